// The first half of the Emphasis op: the sum of the channels of each of `count` pixels. LANES threads share a pixel.
KERNEL channel_sums(ROWS_OF(x), UPDATES(sums), int count, int channels) {
  local float shared[THREADS];
  const int row = (int)get_global_id(0) / LANES;
  float sum = 0.f;
  if (row < count) for (int c = THREAD % LANES * 4; c < channels; c += 4 * LANES) sum += total(ROW_QUAD(x, row, c));
  sum = sum_over(LANES, sum, shared);
  if (row < count && THREAD % LANES == 0) AT(float, sums)[row] = sum;
}
