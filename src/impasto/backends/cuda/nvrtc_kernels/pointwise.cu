// out = activation(source * affine[image, 0] + affine[image, 1] + bias) * times + image_bias + y * factor * *gain,
// where what is null is left out. A thread reads and then writes one run, so out may be the source or y.
// The activations' codes are defined under their names in capitals.

struct Params {
  Joined source;
  const Stored *bias, *times, *image_bias, *y;
  const float *affine, *gain;
  Stored* out;
  uint32 times_stride, image_bias_stride, y_stride;
  uint32 rows, pixels, channels;  // of out; `pixels` are one image's
  uint32 activation, gate_block;  // GEGLU's source alternates between so many values and so many gates
  uint32 folded_width;            // if not 0, out's width, and the source has a folded upsampler's phases
  float factor;
};

__device__ inline float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ inline float activate(float x, uint32 activation) {
  switch (activation) {
    case SILU: return x * sigmoid(x);
    case GELU: return gelu(x);
    case QUICK_GELU: return x * sigmoid(1.702f * x);
    case GELU_TANH: return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
    case TANH: return tanhf(x);
  }
  return __uint_as_float(0x7fc00000u);  // NaN, so that a missing row cannot pass for a copy
}

// The source is [height / 2 + 1, width / 2 + 1, 4 phases, channels], and an odd output lies one step further on.
__device__ inline const Stored* in_phases(const Params& p, uint32 image, uint32 pixel, uint32 channel) {
  const uint32 y = pixel / p.folded_width, x = pixel % p.folded_width;
  const int64 line = int64(image) * (p.pixels / p.folded_width / 2 + 1) + (y + 1) / 2;
  return p.source.at(line * (p.folded_width / 2 + 1) + (x + 1) / 2, (y % 2 * 2 + x % 2) * p.channels + channel);
}

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(const Params p) {
  const uint32 index = blockIdx.x * THREADS + threadIdx.x, runs = p.channels / LANES;
  const uint32 row = index / runs, channel = index % runs * LANES, image = row / p.pixels;
  if (row >= p.rows) return;

  const uint32 skipped = p.activation == GEGLU ? channel / p.gate_block * p.gate_block : 0;
  const Stored* from =
      p.folded_width ? in_phases(p, image, row % p.pixels, channel) : p.source.at(row, channel + skipped);
  Values values = load(from);
  const auto add = [&](const Values& other, float factor) { EACH_LANE values.at[lane] += other.at[lane] * factor; };
  if (p.affine) {
    const float* affine = p.affine + image * 2 * p.channels + channel;
    const Values scale = load(affine), shift = load(affine + p.channels);
    EACH_LANE values.at[lane] = values.at[lane] * scale.at[lane] + shift.at[lane];
  }
  if (p.bias) add(load(p.bias + channel), 1);

  if (p.activation == GEGLU) {
    const Values gate = load(from + p.gate_block);
    EACH_LANE values.at[lane] *= gelu(gate.at[lane]);
  } else if (p.activation != NO_ACTIVATION) {
    EACH_LANE values.at[lane] = activate(values.at[lane], p.activation);
  }

  if (p.times) {
    const Values times = load(p.times + int64(row) * p.times_stride + channel);
    EACH_LANE values.at[lane] *= times.at[lane];
  }
  if (p.image_bias) add(load(p.image_bias + image * p.image_bias_stride + channel), 1);
  if (p.y) add(load(p.y + int64(row) * p.y_stride + channel), p.gain ? p.factor * *p.gain : p.factor);
  store(p.out + int64(row) * p.channels + channel, values);
}
