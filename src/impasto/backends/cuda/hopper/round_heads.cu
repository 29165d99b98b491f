// Writes the records that eight_bit_attention.cu reads. A block rounds 128 tokens of one head: keys to int8, or values
// to e4m3. Every number is read once.
//
// Trained keys and values lie far from zero in some channels. The softmax does not notice a vector that is taken off all
// keys, and one that is taken off all values is added to the result. Any vector will do, so it is the mean of a few
// tokens, which every block works out alike.
//
// Past the last token come copies of its key, which raise no maximum, and zeros for the values and their ones. So the
// attention needs no mask.
//
// eight_bit_attention.py puts before this: BF16, ptx.cuh and rounded_heads.cuh.

constexpr int WARPS = 8, SAMPLES = 32;

struct Shared {
  float4 moments[4][HEAD / 2];
  alignas(16) uint32 means[HEAD / 2];  // in pairs
  float largest[WARPS][4];
};

// A mean under the deviation counts as zero. It gains little, may be chance or the work of one outlying token, and would
// spoil the small values of a token that draws most of the attention.
INLINE float telling_mean(float sum, float squares) { return 2 * sum * sum > SAMPLES * squares ? sum / SAMPLES : 0; }

INLINE void find_means(Shared& shared, const uint16* head, int stride, int tokens) {
  const int pair = threadIdx.x % 64, part = threadIdx.x / 64;
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < SAMPLES / 4; ++i) {
    const int64 token = (2 * (4 * i + part) + 1) * tokens / (2 * SAMPLES);
    const float2 two = unpack(__ldcg(reinterpret_cast<const uint32*>(head + token * stride) + pair));
    sums.x += two.x, sums.y += two.y, sums.z += two.x * two.x, sums.w += two.y * two.y;
  }
  shared.moments[part][pair] = sums;
  __syncthreads();
  if (part == 0) {
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      const float4 more = shared.moments[i][pair];
      sums.x += more.x, sums.y += more.y, sums.z += more.z, sums.w += more.w;
    }
    shared.means[pair] = pack(telling_mean(sums.x, sums.z), telling_mean(sums.y, sums.w));
  }
  __syncthreads();
}

// Over all warps, for each run of 8 lanes.
INLINE float warps_max(Shared& shared, float value, int warp, int lane) {
  if (lane % 8 == 0) shared.largest[warp][lane / 8] = value;
  __syncthreads();
  return lanes_max<3>(shared.largest[lane % 8][lane / 8]);
}

// The 32 keys whose scores one thread will hold share a scale: those whose index has the same second and third bit.
INLINE void round_keys(const Params& p, Shared& shared, const uint16* head, int first, char* record, int warp, int lane) {
  Tokens tokens;
  load_tokens(tokens, head, p.k_stride, first + 16 * warp, p.keys, lane);
  find_means(shared, head, p.k_stride, p.keys);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint4 mean = reinterpret_cast<const uint4*>(shared.means)[i / 2 * 4 + lane % 4];
    uint4& run = tokens[i % 2][i / 2];
    run.x = subtract_pairs(run.x, mean.x), run.y = subtract_pairs(run.y, mean.y);
    run.z = subtract_pairs(run.z, mean.z), run.w = subtract_pairs(run.w, mean.w);
  }
  Rotated keys;
  rotate(keys, tokens, lane);
  const float own = lanes_max<3>(fmaxf(largest_magnitude(keys[0]), largest_magnitude(keys[1])));
  const float largest = warps_max(shared, own, warp, lane), factor = __fdividef(127.0f, largest);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    uint32* rows = reinterpret_cast<uint32*>(record + i / 2 * KEY_SLAB + 16 * (16 * warp + i % 2 * 8));
    rows[lane] = round_to_int8(keys[i % 2], i / 2, factor);
  }
  if (warp == 0 && lane % 8 == 0) reinterpret_cast<float*>(record + KEY_SCALES)[lane / 8] = largest / 127;
}

// A warp writes one slab, and a thread four channels of it. e4m3 keeps its precision over a range of 28,000 to one, so
// one scale serves the block, outlying channels and all.
//
// The tokens are put in the order in which a thread's scores become its fragment of shares, and the channels in the one
// that gives it runs of 8 in the result.
INLINE void round_values(const Params& p, Shared& shared, const uint16* head, int first, char* record, int warp, int lane) {
  uint2 tokens[16];
  const int left = p.keys - first - 16 * warp;
  const auto token_at = [](int place) { return place / 4 * 2 + place % 2 + place / 2 % 2 * 8; };
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int64 token = min(first + 16 * warp + token_at(i), p.keys - 1);
    tokens[i] = __ldcg(reinterpret_cast<const uint2*>(head + token * p.v_stride) + lane);
  }
  find_means(shared, head, p.v_stride, p.keys);
  const float2 low = unpack(shared.means[2 * lane]), high = unpack(shared.means[2 * lane + 1]);
  float values[64];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 a = unpack(tokens[i].x), b = unpack(tokens[i].y);
    values[i] = a.x - low.x, values[16 + i] = a.y - low.y, values[32 + i] = b.x - high.x, values[48 + i] = b.y - high.y;
  }
  const float largest = warps_max(shared, lanes_max<5>(largest_magnitude(values)), warp, lane);
  const float factor = __fdividef(LARGEST_FP8, largest);

  uint32 live[4] = {~0u, ~0u, ~0u, ~0u};
  if (left < 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i) live[i / 4] ^= token_at(i) < left ? 0 : 0xffu << i % 4 * 8;
  }
  uint4* slab = reinterpret_cast<uint4*>(record + VALUES + warp * VALUE_SLAB);
#pragma unroll
  for (int channel = 0; channel < 4; ++channel) {
    const auto word = [&](int i) {
      const float* four = values + 16 * channel + 4 * i;
      return pack_fp8(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor) & live[i];
    };
    slab[lane / 8 * 32 + 8 * channel + lane % 8] = {word(0), word(1), word(2), word(3)};
  }
  constexpr uint32 FP8_ONES = 0x38383838;
  if (lane < 8) slab[HEAD + lane] = {FP8_ONES & live[0], FP8_ONES & live[1], FP8_ONES & live[2], FP8_ONES & live[3]};
  if (threadIdx.x == 0) *reinterpret_cast<float*>(record + VALUE_SCALE) = largest / LARGEST_FP8;
  if (first == 0 && warp == 0)
    reinterpret_cast<float4*>(p.means)[(blockIdx.z * gridDim.x + blockIdx.x) / 2 * 32 + lane] = {low.x, low.y, high.x, high.y};
}

// The grid is [2 x key heads, blocks, images].
extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) round_heads(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = blockIdx.x / 2;
  const int block = gridDim.y - 1 - blockIdx.y;  // the tokens that were written last may still be in the cache
  const int64 image = blockIdx.z;
  char* record = p.records + ((image * (gridDim.x / 2) + head) * gridDim.y + block) * RECORD;
  await_inputs();
  release_next_kernel();
  if (blockIdx.x % 2) round_values(p, shared, p.v + image * p.keys * p.v_stride + head * HEAD, block * BLOCK, record, warp, lane);
  else round_keys(p, shared, p.k + image * p.keys * p.k_stride + head * HEAD, block * BLOCK, record, warp, lane);
}
