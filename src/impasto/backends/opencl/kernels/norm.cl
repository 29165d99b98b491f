// The Norm op. LANES threads share one of the `count` heads of all tokens. They read it three times, for the mean, the
// variance and the result; twice from cache.
KERNEL norm(ROWS_OF(x), ROWS_OF(scale), ROWS_OF(shift), READS(gain), READS(bias), UPDATES(out), int count, int tokens,
            int heads, int size, int rms, float eps) {
  local float shared[THREADS];
  const int unit = (int)get_global_id(0) / LANES, end = unit < count ? size : 0;
  const int row = min(unit, count - 1) / heads, first = unit % heads * size, channels = first + size;
#define EACH_QUAD for (int c = THREAD % LANES * 4; c < end; c += 4 * LANES)

  float sum = 0.f, squares = 0.f;
  if (!rms) EACH_QUAD sum += total(ROW_QUAD(x, row, first + c));
  const float mean = sum_over(LANES, sum, shared) / (float)size;
  EACH_QUAD {
    float4 d = select(splat(0.f), ROW_QUAD(x, row, first + c) - mean, (int4)(0, 1, 2, 3) < (int4)(size - c));
    squares += total(d * d);
  }
  const float inverse = rsqrt(sum_over(LANES, squares, shared) / (float)size + eps);
  EACH_QUAD {
    const float4 gain = GIVEN(gain) ? AT(float4, gain)[c / 4] : splat(1.f);
    const float4 bias = GIVEN(bias) ? AT(float4, bias)[c / 4] : splat(0.f);
    float4 v = (ROW_QUAD(x, row, first + c) - mean) * inverse * gain + bias;
    if (GIVEN(scale)) v *= 1.f + ROW_QUAD(scale, row / tokens, first + c);
    if (GIVEN(shift)) v += ROW_QUAD(shift, row / tokens, first + c);
    store4(v, AT(item, out) + (unit * size + c), size - c);
  }
}
