// The second half of the Emphasis op. A work group has one pixel, and finds the range of its image's sums for itself.
KERNEL emphasis(ROWS_OF(x), READS(sums), UPDATES(out), int pixels, int channels) {
  local float2 ranges[THREADS];
  const float own = AT(float, sums)[GROUP];
  float2 range = (float2)(own);
  for (int pixel = THREAD; pixel < pixels; pixel += THREADS) {
    const float sum = AT(float, sums)[GROUP / pixels * pixels + pixel];
    range = (float2)(fmin(range.x, sum), fmax(range.y, sum));
  }
  ranges[THREAD] = range;
  SYNC;
  for (int i = 0; i < THREADS; i++) range = (float2)(fmin(range.x, ranges[i].x), fmax(range.y, ranges[i].y));
  const float level = range.y > range.x ? (own - range.x) / (range.y - range.x) : 0.f;
  for (int c = 4 * THREAD; c < channels; c += 4 * THREADS) {
    store4(ROW_QUAD(x, GROUP, c) * level, AT(item, out) + (GROUP * channels + c), channels - c);
  }
}
