// A group norm's statistics, as each channel's scale and shift: sum_spans, then affine_of_sums.
// Sums are of differences from the group's first value, so that the variance survives a large mean.

struct Params {
  Joined source;
  const Stored *image_bias, *gain, *bias;
  float* sums;    // [images, spans, channels, 2]: of the differences and of their squares
  float* affine;  // [images, 2, channels]
  uint32 pixels, spans, span, group_size, bias_stride;
  float eps;
};

constexpr uint32 DOWN = THREADS / ACROSS;  // a block reads ACROSS runs, one cache line, from each of DOWN pixels

__device__ inline float added(const Params& p, uint32 image, uint32 channel) {
  return p.image_bias ? widen(p.image_bias[image * p.bias_stride + channel]) : 0;
}

// What is subtracted from a channel's stored values.
__device__ inline float pivot(const Params& p, uint32 image, uint32 channel) {
  const uint32 first = channel / p.group_size * p.group_size;
  return widen(*p.source.at(int64(image) * p.pixels, first)) + added(p, image, first) - added(p, image, channel);
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_spans(const Params p) {
  __shared__ float partial[DOWN][ACROSS * LANES * 2 + 1];
  const uint32 image = blockIdx.z, column = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
  const uint32 first = blockIdx.x * ACROSS * LANES, channel = first + column * LANES, channels = p.source.channels;
  Values total = {}, squares = {}, pivots;
  if (channel < channels) {
    EACH_LANE pivots.at[lane] = pivot(p, image, channel + lane);
    const uint32 start = blockIdx.y * p.span, end = start + p.span < p.pixels ? start + p.span : p.pixels;
#pragma unroll 4
    for (uint32 pixel = start + down; pixel < end; pixel += DOWN) {
      const Values values = load(p.source.at(int64(image) * p.pixels + pixel, channel));
      EACH_LANE {
        const float difference = values.at[lane] - pivots.at[lane];
        total.at[lane] += difference;
        squares.at[lane] += difference * difference;
      }
    }
  }
  EACH_LANE {
    partial[down][(column * LANES + lane) * 2] = total.at[lane];
    partial[down][(column * LANES + lane) * 2 + 1] = squares.at[lane];
  }
  __syncthreads();
  if (threadIdx.x < ACROSS * LANES * 2 && first + threadIdx.x / 2 < channels) {
    float sum = 0;
    for (uint32 each = 0; each < DOWN; ++each) sum += partial[each][threadIdx.x];
    p.sums[((image * p.spans + blockIdx.y) * channels + first) * 2 + threadIdx.x] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) affine_of_sums(const Params p) {
  __shared__ float partial[THREADS / 32][2];
  const uint32 image = blockIdx.y, first = blockIdx.x * p.group_size, channels = p.source.channels;
  float total = 0, squares = 0;
  for (uint32 entry = threadIdx.x; entry < p.spans * p.group_size; entry += THREADS) {
    const uint32 span = entry / p.group_size, channel = first + entry % p.group_size;
    const float* sums = p.sums + ((image * p.spans + span) * channels + channel) * 2;
    total += sums[0];
    squares += sums[1];
  }
  total = warp_sum(total);
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) {
    partial[threadIdx.x / 32][0] = total;
    partial[threadIdx.x / 32][1] = squares;
  }
  __syncthreads();
  total = squares = 0;
  for (const auto& sums : partial) {
    total += sums[0];
    squares += sums[1];
  }
  const float count = float(p.pixels) * p.group_size, offset = total / count;
  const float variance = squares / count - offset * offset;
  const float inverse_deviation = rsqrtf((variance < 0 ? 0 : variance) + p.eps);
  for (uint32 channel = first + threadIdx.x; channel < first + p.group_size; channel += THREADS) {
    const float scale = widen(p.gain[channel]) * inverse_deviation, mean = pivot(p, image, channel) + offset;
    p.affine[image * 2 * channels + channel] = scale;
    p.affine[(image * 2 + 1) * channels + channel] = widen(p.bias[channel]) - mean * scale;
  }
}
