// Every matrix product: linear layers, convolution as an implicit GEMM, and the products inside Winograd.
//
// weights has the columns from `first_column` to `end`, laid out as packing.py says. A group works out
// TILE_ROWS x TILE_COLUMNS, and each of its threads ROWS x 4 QUADS in registers, DEPTH channels to a step.
//
// With STAGED, a step's operands pass through local memory, which is double-buffered: the next step's loads are in
// flight during this one's arithmetic, and a step needs one barrier. Without, there is no local memory or barrier.
//
// There are `parts` products. They are runs of the depth, which keep a large device busy on a small result, or with
// SIDE, Winograd's points. Their sums go to `partials`, [parts][rows][columns], and another kernel finishes them.

#define LINE(k) (tap * inputs + min(depth + (k), inputs - 1))

// Transformed filters would take four to eight times the memory of the 3x3 ones. So each point's are made from the
// nine taps on their way to local memory, at the cost of a few more rows in the tile.
#if SIDE
#define TAPS_LOADED 9
#else
#define TAPS_LOADED 1
#endif

// 32 consecutive threads cover 4 x 8 threads' sums, which is the fewest distinct reads of local memory.
#define ACROSS (TILE_COLUMNS / (4 * QUADS))
#define DOWN (TILE_ROWS / ROWS)
#define LANES (ACROSS < 8 ? ACROSS : 8)

#if STAGED
#define INPUT_QUADS (TILE_ROWS * DEPTH / 4)
#define WEIGHT_QUADS (TILE_COLUMNS * DEPTH / 4)
#define INPUT_LOADS CEIL_DIV(INPUT_QUADS, THREADS)
#define WEIGHT_LOADS CEIL_DIV(WEIGHT_QUADS, THREADS)
#define INPUT_ROW(i) ((THREAD + (i) * THREADS) / (DEPTH / 4))
#define WEIGHT_ROW(i) ((THREAD + (i) * THREADS) / (TILE_COLUMNS / 4))
#define EACH_INPUT EACH(i, INPUT_LOADS) if (INPUT_QUADS % THREADS == 0 || INPUT_ROW(i) < TILE_ROWS)
#define EACH_WEIGHT EACH(i, WEIGHT_LOADS) if (WEIGHT_QUADS % THREADS == 0 || WEIGHT_ROW(i) < DEPTH)
#define PITCH (TILE_ROWS + 4)  // spreads the transposing stores over the banks
#endif

// The pixel that `row` of the result reads under a tap of the filter.
INLINE int pixel_under(const Source *s, const Result *r, int row, int tap, int taps, int stride, int pad) {
  if (row >= r->rows) return -1;
  if (taps == 1) return row;
  int line = row / r->width, image = line / r->height;
  int y = line - image * r->height, x = row - line * r->width;
  return pixel_at(s, r, image, y * stride + tap / 3 - pad, x * stride + tap % 3 - pad);
}

KERNEL product(SOURCE_ARGUMENTS(READS), RESULT_ARGUMENTS, READS(weights), UPDATES(partials), int inputs, int taps,
               int stride, int pad, int first_column, int end, int columns, int parts) {
  const Source s = SOURCE;
  const Result r = RESULT;
  const global weight_quad *weights = AT(weight_quad, weights);
  const int weight_quads = CEIL_DIV(end - first_column, 4);
  const int row_tiles = CEIL_DIV(r.rows, TILE_ROWS), column_tiles = CEIL_DIV(end - first_column, TILE_COLUMNS);
#if SIDE  // neighbouring groups share their filters
  const int top = GROUP % row_tiles * TILE_ROWS, part = GROUP / row_tiles % parts;
  const int left = GROUP / row_tiles / parts * TILE_COLUMNS;
  const int steps_per_tap = CEIL_DIV(inputs, DEPTH), first_step = 0, steps = steps_per_tap;
  float shares[9];
  EACH(t, 9) shares[t] = FILTER_TRANSFORM[part / POINTS][t / 3] * FILTER_TRANSFORM[part % POINTS][t % 3];
#define PIXEL(row) ((row) < r.rows ? part * r.rows + (row) : -1)
#else
  const int left = GROUP % column_tiles * TILE_COLUMNS, top = GROUP / column_tiles % row_tiles * TILE_ROWS;
  const int part = GROUP / column_tiles / row_tiles, steps_per_tap = CEIL_DIV(inputs, DEPTH);
  const int first_step = taps * steps_per_tap * part / parts;
  const int steps = taps * steps_per_tap * (part + 1) / parts - first_step;
#define PIXEL(row) pixel_under(&s, &r, row, tap, taps, stride, pad)
#endif
  const int down = THREAD / LANES % DOWN, across = THREAD % LANES + THREAD / (LANES * DOWN) * LANES;
  const int row = top + 4 * down, column = first_column + left + 4 * across;
  int tap = first_step / steps_per_tap, depth = first_step % steps_per_tap * DEPTH;

  float4 sums[ROWS][QUADS];
  EACH_SUM sums[i][j] = splat(0.f);

#if STAGED
  local float4 input_tiles[2][DEPTH * PITCH / 4], weight_tiles[2][WEIGHT_QUADS];
  const int own_depth = THREAD % (DEPTH / 4) * 4;
  const int own_quad = min(left / 4 + THREAD % (TILE_COLUMNS / 4), weight_quads - 1);
  int pixels[INPUT_LOADS], images[INPUT_LOADS];
  EACH(i, INPUT_LOADS) {
    pixels[i] = PIXEL(top + INPUT_ROW(i));
    images[i] = SIDE ? 0 : (top + INPUT_ROW(i)) / (r.height * r.width);
  }

  for (int step = 0; step <= steps; step++) {  // loads this step, and multiplies the one before
    const int c = depth + own_depth, loading = step < steps;
    quad loaded[INPUT_LOADS];
    weight_quad loaded_weights[WEIGHT_LOADS][TAPS_LOADED];
    if (loading) {
      // Past the edges any valid address will do: those inputs become zeros, and those columns are not stored.
      EACH_INPUT loaded[i] = fetch(&s, max(pixels[i], 0), c < s.channels ? c : 0);
      EACH_WEIGHT {
        const int line = LINE(WEIGHT_ROW(i));
#if SIDE
        EACH(t, 9) loaded_weights[i][t] = shares[t] != 0.f ? FETCH(line + t * inputs, own_quad) : (weight_quad)(0);
#else
        loaded_weights[i][0] = FETCH(line, own_quad);
#endif
      }
    }

    if (step > 0) {
      const local float4 *a = input_tiles[~step & 1] + down, *b = weight_tiles[~step & 1] + across;
      EACH(k, DEPTH) {
        float4 factors[QUADS];
        EACH(j, QUADS) factors[j] = b[k * (TILE_COLUMNS / 4) + j * (QUAD_GAP / 4)];
        EACH(i, ROWS / 4) {
          float4 four = a[k * (PITCH / 4) + i * (ROW_GAP / 4)];
          EACH(j, QUADS) {
            sums[4 * i][j] += four.x * factors[j];
            sums[4 * i + 1][j] += four.y * factors[j];
            sums[4 * i + 2][j] += four.z * factors[j];
            sums[4 * i + 3][j] += four.w * factors[j];
          }
        }
      }
    }

    if (loading) {
      EACH_INPUT {
        float4 v = splat(0.f);
        if (pixels[i] >= 0 && c < s.channels)
          v = SIDE ? widen(loaded[i]) : prologue(&s, widen(loaded[i]), images[i], c);
        local float *to = (local float *)input_tiles[step & 1] + own_depth * PITCH + INPUT_ROW(i);
        to[0] = v.x, to[PITCH] = v.y, to[2 * PITCH] = v.z, to[3 * PITCH] = v.w;
      }
      EACH_WEIGHT {
#if SIDE
        float4 v = splat(0.f);
        EACH(t, 9) v += shares[t] * WEIGHTS(loaded_weights[i][t], LINE(WEIGHT_ROW(i)) + t * inputs, own_quad);
#else
        float4 v = WEIGHTS(loaded_weights[i][0], LINE(WEIGHT_ROW(i)), own_quad);
#endif
        weight_tiles[step & 1][THREAD + i * THREADS] = v;
      }
      depth += DEPTH;
      if (!SIDE && depth >= inputs) {
        depth = 0, tap++;
        EACH(i, INPUT_LOADS) pixels[i] = PIXEL(top + INPUT_ROW(i));
      }
    }
    SYNC;
  }
#else
  int pixels[ROWS], images[ROWS];
  EACH(i, ROWS) pixels[i] = PIXEL(ROW(i)), images[i] = ROW(i) / (r.height * r.width);
  for (int step = 0; step < steps; step++) {
    float4 factors[4][QUADS];
    EACH(k, 4) EACH(j, QUADS) {
      int own_quad = min((COLUMN(j) - first_column) / 4, weight_quads - 1);
      factors[k][j] = WEIGHTS(FETCH(LINE(k), own_quad), LINE(k), own_quad);
    }
    EACH(i, ROWS) if (pixels[i] >= 0) {
      float4 v = prologue(&s, widen(fetch(&s, pixels[i], depth)), images[i], depth);
      EACH(j, QUADS)
        sums[i][j] += v.x * factors[0][j] + v.y * factors[1][j] + v.z * factors[2][j] + v.w * factors[3][j];
    }
    depth += DEPTH;
    if (depth >= inputs) {
      depth = 0, tap++;
      EACH(i, ROWS) pixels[i] = PIXEL(ROW(i));
    }
  }
#endif

  if (SIDE || parts > 1) {
    EACH_SUM {
      if (ROW(i) < r.rows && COLUMN(j) < end)
        AT(float4, partials)[(part * r.rows + ROW(i)) * CEIL_DIV(columns, 4) + COLUMN(j) / 4] = sums[i][j];
    }
  } else {
    finish(&r, sums, row, column, end);
  }
}
