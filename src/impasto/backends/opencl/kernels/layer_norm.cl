// LANES threads share a row. They read it three times, for the mean, the variance and the result; twice from cache.
KERNEL layer_norm(READS(x), READS(gain), READS(bias), UPDATES(out), int rows, int channels, float eps) {
  local float shared[THREADS];
  const int row = (int)get_global_id(0) / LANES, end = row < rows ? channels : 0;
  const global item *x = AT(item, x) + min(row, rows - 1) * channels;
#define EACH_QUAD for (int c = THREAD % LANES * 4; c < end; c += 4 * LANES)

  float sum = 0.f, squares = 0.f;
  EACH_QUAD sum += total(load4(x + c, channels - c));
  const float mean = sum_over(LANES, sum, shared) / (float)channels;
  EACH_QUAD {
    float4 d = select(splat(0.f), load4(x + c, channels - c) - mean, (int4)(0, 1, 2, 3) < (int4)(channels - c));
    squares += total(d * d);
  }
  const float scale = rsqrt(sum_over(LANES, squares, shared) / (float)channels + eps);
  EACH_QUAD {
    float4 v = (load4(x + c, channels - c) - mean) * scale * AT(float4, gain)[c / 4] + AT(float4, bias)[c / 4];
    store4(v, AT(item, out) + (row * channels + c), channels - c);
  }
}
