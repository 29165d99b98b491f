// A warp to a row. It reads the row three times, the last two from the cache.

struct Params {
  const Stored *x, *gain, *bias;
  Stored* out;
  uint32 rows, channels, x_stride;
  float eps;
};

extern "C" __global__ void __launch_bounds__(THREADS) layer_norm(const Params p) {
  const int64 row = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (row >= p.rows) return;
  const Stored* x = p.x + row * p.x_stride;
  const uint32 first = threadIdx.x % 32 * LANES, step = 32 * LANES;

  float total = 0, squares = 0;
  for (uint32 channel = first; channel < p.channels; channel += step) {
    const Values values = load(x + channel);
    EACH_LANE total += values.at[lane];
  }
  const float mean = warp_sum(total) / p.channels;
  for (uint32 channel = first; channel < p.channels; channel += step) {
    const Values values = load(x + channel);
    EACH_LANE squares += (values.at[lane] - mean) * (values.at[lane] - mean);
  }
  const float scale = rsqrtf(warp_sum(squares) / p.channels + p.eps);
  for (uint32 channel = first; channel < p.channels; channel += step) {
    Values values = load(x + channel);
    const Values gain = p.gain ? load(p.gain + channel) : Values{}, bias = p.bias ? load(p.bias + channel) : Values{};
    EACH_LANE values.at[lane] = (values.at[lane] - mean) * scale * (p.gain ? gain.at[lane] : 1) + bias.at[lane];
    store(p.out + row * p.channels + channel, values);
  }
}
