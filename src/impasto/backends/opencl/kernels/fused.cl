// The prologue and the epilogue that products and Winograd's transforms share, and the activations.
//
// Which fields are fused is a run-time argument: the branches are uniform and outside the inner loops, and one
// program serves every layer, which matters where a compiler takes seconds for each.

// x * sigmoid(slope * logit)
#define LOGISTIC_GATE(x, logit, slope) DIVIDE(x, 1.f + EXP2((logit) * (-(slope) * LOG2_E)))

// Abramowitz and Stegun's 7.1.26, within 1.5e-7 of erf and a fraction of the built-in's length.
INLINE float gelu(float x) {
  float t = DIVIDE(1.f, 1.f + 0.3275911f * 0.70710678f * fabs(x));
  float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  float beyond = 0.5f * series * EXP2(x * x * (-0.5f * LOG2_E));
  return x * (x > 0.f ? 1.f - beyond : beyond);
}

INLINE float4 gelu4(float4 v) { return (float4)(gelu(v.x), gelu(v.y), gelu(v.z), gelu(v.w)); }

// All but the exact GELU are one logistic gate, so that a tile's unrolled epilogue holds it only once for each sum.
INLINE float4 activate(float4 v, int activation) {
  float4 gated = v;
  float slope = NAN, cubic = 0.f, less = 0.f;
  switch (activation) {
    case SILU: slope = 1.f; break;
    case GELU: return gelu4(v);
    case QUICK_GELU: slope = 1.702f; break;
    case GELU_TANH: slope = 1.59576912f, cubic = 0.044715f; break;
    case TANH: slope = 2.f, gated = splat(2.f), less = 1.f; break;
  }
  return LOGISTIC_GATE(gated, v + cubic * v * v * v, slope) - less;
}

// x and tail are [images, height, width, their channels]. Tokens count as a picture one pixel high.
typedef struct {
  const global item *x, *tail;
  const global float *affine;
  int has_affine, silu, upsample, height, width, x_channels, channels;
  int skip;  // for a band of a convolution: the rows, after upsampling, that lie above those of the result
} Source;

#define SOURCE_ARGUMENTS(ACCESS) \
  ACCESS(x), READS(tail), READS(affine), int silu, int upsample, int height, int width, int x_channels, int channels, \
      int skip
#define SOURCE \
  {AT(item, x), AT(item, tail), AT(float, affine), GIVEN(affine), silu, upsample, height, width, x_channels, channels, \
   skip}

typedef struct {
  global item *out;
  const global item *gate, *image_bias, *residual;
  const global float *bias;
  int has_bias, has_gate, has_image_bias, has_residual, activation, gate_stride, image_bias_stride;
  int rows, height, width, channels;
} Result;

#define RESULT_ARGUMENTS                                                                            \
  UPDATES(out), ROWS_OF(gate), ROWS_OF(image_bias), UPDATES(residual), READS(bias), int activation, \
      int out_rows, int out_height, int out_width, int out_channels
#define RESULT                                                                                                      \
  {AT(item, out), AT(item, gate), AT(item, image_bias), AT(item, residual), AT(float, bias), GIVEN(bias), GIVEN(gate), \
   GIVEN(image_bias), GIVEN(residual), activation, gate_stride, image_bias_stride, out_rows, out_height, out_width,  \
   out_channels}

// The stored pixel at (y, x) of the input as it is after upsampling, or -1 in the padding.
INLINE int pixel_at(const Source *s, const Result *r, int image, int y, int x) {
  int height = s->upsample ? 2 * s->height - (r->height & 1) : s->height, width = s->upsample ? r->width : s->width;
  y += s->skip;
  int inside = y >= 0 && y < height && x >= 0 && x < width;
  return inside ? (image * s->height + (y >> s->upsample)) * s->width + (x >> s->upsample) : -1;
}

INLINE const global item *channel_at(const Source *s, int pixel, int c) {
  int in_tail = c >= s->x_channels;
  const global item *first = in_tail ? s->tail + (c - s->x_channels) : s->x + c;
  return first + pixel * (in_tail ? s->channels - s->x_channels : s->x_channels);
}

INLINE quad fetch(const Source *s, int pixel, int c) {
#if RAGGED
  item parts[4];
  EACH(i, 4) parts[i] = c + i < s->channels ? *channel_at(s, pixel, c + i) : (item)0;
  return QUAD(parts[0], parts[1], parts[2], parts[3]);
#else
  return *(const global quad *)channel_at(s, pixel, c);
#endif
}

INLINE float4 prologue(const Source *s, float4 v, int image, int c) {
  if (s->has_affine) {
    const global float *scale = s->affine + image * 2 * s->channels + c;
    v = v * load_floats(scale, s->channels - c) + load_floats(scale + s->channels, s->channels - c);
  }
  return s->silu ? LOGISTIC_GATE(v, v, 1.f) : v;
}

// A thread's sums are ROWS rows by QUADS quads. Rows come in runs of four, ROW_GAP apart; quads lie QUAD_GAP apart.
#ifdef TILE_ROWS
#define ROW_GAP (TILE_ROWS / (ROWS / 4))
#define QUAD_GAP (TILE_COLUMNS / QUADS)
#else
#define ROWS 1
#define QUADS 1
#define ROW_GAP 0
#define QUAD_GAP 0
#endif
#define ROW(i) (row + (i) % 4 + (i) / 4 * ROW_GAP)
#define COLUMN(j) (column + (j) * QUAD_GAP)
#define EACH_SUM EACH(i, ROWS) EACH(j, QUADS)

// Applies the epilogue and stores the columns below `end`. For GEGLU they alternate between value and gate.
// Loads are clamped rather than skipped, and all come before the first store, so that they are in flight together.
// The residual may be `out` itself, where a clamped load would race, so that one is skipped.
INLINE void finish(const Result *r, float4 sums[ROWS][QUADS], int row, int column, int end) {
  int last = (end - 1) & ~3;
  if (r->has_bias) {
    EACH(j, QUADS) {
      float4 bias = *(const global float4 *)(r->bias + min(COLUMN(j), last));
      EACH(i, ROWS) sums[i][j] += bias;
    }
  }
  if (r->activation == GEGLU) {
    EACH_SUM {
      float2 gated = sums[i][j].xz * (float2)(gelu(sums[i][j].y), gelu(sums[i][j].w));
      if (ROW(i) < r->rows && COLUMN(j) < end)
        store2(gated, r->out + (ROW(i) * r->channels + COLUMN(j) / 2), (end - COLUMN(j)) / 2);
    }
    return;
  }
  if (r->activation) EACH_SUM sums[i][j] = activate(sums[i][j], r->activation);
  if (r->has_gate || r->has_image_bias) {  // linear layers have the one, and convolutions the other
    const global item *rows = r->has_gate ? r->gate : r->image_bias;
    const int stride = r->has_gate ? r->gate_stride : r->image_bias_stride;
    EACH_SUM {
      int image = min(ROW(i), r->rows - 1) / (r->height * r->width), c = min(COLUMN(j), last);
      float4 own = load4(rows + (image * stride + c), end - c);
      sums[i][j] = r->has_gate ? sums[i][j] * own : sums[i][j] + own;
    }
  }
  if (r->has_residual) {
    EACH(i, ROWS) {
      float4 residuals[QUADS];
      EACH(j, QUADS) {
        int inside = ROW(i) < r->rows && COLUMN(j) < end;
        residuals[j] = inside ? load4(r->residual + (ROW(i) * r->channels + COLUMN(j)), end - COLUMN(j)) : splat(0.f);
      }
      EACH(j, QUADS) sums[i][j] += residuals[j];
    }
  }
  EACH_SUM {
    if (ROW(i) < r->rows && COLUMN(j) < end)
      store4(sums[i][j], r->out + (ROW(i) * r->channels + COLUMN(j)), end - COLUMN(j));
  }
}
