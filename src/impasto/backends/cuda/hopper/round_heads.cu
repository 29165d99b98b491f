// Writes the records that eight_bit_attention.cu reads. Four blocks share a record: two round a part of its keys to int8,
// and two round half of its values' channels to e4m3. Every number is read once.
//
// Trained keys and values lie far from zero in some channels. The softmax does not notice a vector that is taken off all
// keys, and one that is taken off all values is added to the result. Any vector will do, so it is the mean of a few
// tokens, which every block works out alike.
//
// Past the last token come copies of its key, which raise no maximum, and zeros for the values and their ones. So the
// attention needs no mask.
//
// eight_bit_attention.py puts before this: BF16, ptx.cuh, schedule.cuh and rounded_heads.cuh.

constexpr int WARPS = 8, SAMPLES = 32;
constexpr float LARGEST_FP8 = 448.0f;

struct Shared {
  float4 moments[4][HEAD / 2];
  alignas(16) uint32 means[HEAD / 2];  // in pairs
  float largest[WARPS][4], longest[WARPS];
};

// A block's share of the work.
struct Task {
  int image, head, first, half;
  char* record;

  INLINE explicit Task(const Params& p) : image(blockIdx.z), head(blockIdx.x / 4), half(blockIdx.x % 2) {
    const int block = gridDim.y - 1 - blockIdx.y;  // the tokens that were written last may still be in the cache
    first = block * BLOCK, record = p.records + (int64(key_head()) * gridDim.y + block) * RECORD;
  }
  INLINE int key_head() const { return image * (gridDim.x / 4) + head; }
  INLINE Scales* scales() const { return reinterpret_cast<Scales*>(record + SCALES); }
};

// A mean under the deviation counts as zero. It gains little, may be chance or the work of one outlying token, and would
// spoil the small values of a token that draws most of the attention.
INLINE float telling_mean(float sum, float squares) { return 2 * sum * sum > SAMPLES * squares ? sum / SAMPLES : 0; }

INLINE void find_means(Shared& shared, const uint16* head, int stride, int tokens) {
  const int pair = threadIdx.x % 64, quarter = threadIdx.x / 64;
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < SAMPLES / 4; ++i) {
    const int64 token = (2 * (4 * i + quarter) + 1) * tokens / (2 * SAMPLES);
    const float2 two = unpack(__ldcg(reinterpret_cast<const uint32*>(head + token * stride) + pair));
    sums.x += two.x, sums.y += two.y, sums.z += two.x * two.x, sums.w += two.y * two.y;
  }
  shared.moments[quarter][pair] = sums;
  __syncthreads();
  if (quarter == 0) {
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      const float4 more = shared.moments[i][pair];
      sums.x += more.x, sums.y += more.y, sums.z += more.z, sums.w += more.w;
    }
    shared.means[pair] = pack(telling_mean(sums.x, sums.z), telling_mean(sums.y, sums.w));
  }
  __syncthreads();
}

// The 32 keys whose scores one thread will hold share a scale: those whose index has the same second and third bit.
INLINE void round_keys(const Params& p, const Task& task, Shared& shared, int warp, int lane) {
  const uint16* head = p.k + int64(task.image) * p.keys * p.k_stride + task.head * HEAD;
  Tokens tokens;
  load_tokens(tokens, head, p.k_stride, task.first + task.half * PART + 16 * warp, p.keys, lane);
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
  const float own = lanes_max<3>(fmaxf(largest_magnitude(keys[0]), largest_magnitude(keys[1]))), length = longest(keys);
  if (lane % 8 == 0) shared.largest[warp][lane / 8] = own, shared.longest[warp] = length;
  __syncthreads();
  const float largest = lanes_max<3>(shared.largest[lane % 8][lane / 8]), factor = __fdividef(127.0f, largest);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    char* rows = task.record + task.half * PART_BYTES + i / 2 * KEY_SLAB + 16 * (16 * warp + i % 2 * 8);
    reinterpret_cast<uint32*>(rows)[lane] = round_to_int8(keys[i % 2], i / 2, factor);
  }
  if (warp) return;
  task.scales()[lane / 8].keys[task.half] = largest / 127;
  task.scales()[2 * task.half + lane % 2].longest = lanes_max<3>(shared.longest[lane % 8]);
}

// The token at a place in a slab. In this order a thread's scores become its fragment of shares as they are.
INLINE constexpr int token_at(int place) { return place / 4 * 2 + place % 2 + place / 2 % 2 * 8; }

// Half a warp writes one slab, and a thread four channels of it, to the rows that `result_channel` says. e4m3 keeps its
// precision over a range of 28,000 to one, so one scale serves the block, outlying channels and all.
INLINE void round_values(const Params& p, const Task& task, Shared& shared, int warp, int lane) {
  const uint16* head = p.v + int64(task.image) * p.keys * p.v_stride + task.head * HEAD;
  const int slab = threadIdx.x / 16, first = task.first + 16 * slab, four = 16 * task.half + lane % 16;
  uint2 tokens[16];
#pragma unroll
  for (int i = 0; i < 16; ++i)
    tokens[i] = __ldcg(reinterpret_cast<const uint2*>(head + int64(min(first + token_at(i), p.keys - 1)) * p.v_stride) + four);
  find_means(shared, head, p.v_stride, p.keys);
  const float2 low = unpack(shared.means[2 * four]), high = unpack(shared.means[2 * four + 1]);
  if (first == 0) reinterpret_cast<float4*>(p.means + task.key_head() * HEAD)[four] = {low.x, low.y, high.x, high.y};
  float values[64];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 a = unpack(tokens[i].x), b = unpack(tokens[i].y);
    values[i] = a.x - low.x, values[16 + i] = a.y - low.y, values[32 + i] = b.x - high.x, values[48 + i] = b.y - high.y;
  }
  shared.largest[warp][0] = lanes_max<5>(largest_magnitude(values));
  __syncthreads();
  const float largest = lanes_max<3>(shared.largest[lane % 8][0]), factor = __fdividef(LARGEST_FP8, largest);
  if (threadIdx.x < 2) task.scales()[2 * task.half + lane].values = largest / LARGEST_FP8;

  uint32 live[4] = {~0u, ~0u, ~0u, ~0u};
  if (first + 16 > p.keys) {
#pragma unroll
    for (int i = 0; i < 16; ++i) live[i / 4] ^= first + token_at(i) < p.keys ? 0 : 0xffu << i % 4 * 8;
  }
  uint4* rows = reinterpret_cast<uint4*>(task.record + VALUES + slab * VALUE_SLAB) + 4 * task.half + lane % 4;
#pragma unroll
  for (int channel = 0; channel < 4; ++channel) {
    const auto word = [&](int i) {
      const float* some = values + 16 * channel + 4 * i;
      return pack_fp8(some[0] * factor, some[1] * factor, some[2] * factor, some[3] * factor) & live[i];
    };
    rows[lane % 16 / 4 * 32 + 8 * channel] = {word(0), word(1), word(2), word(3)};
  }
  constexpr uint32 FP8_ONES = 0x38383838;
  if (lane % 16 < 4) rows[HEAD] = {FP8_ONES & live[0], FP8_ONES & live[1], FP8_ONES & live[2], FP8_ONES & live[3]};
}

// The grid is [4 x key heads, records of a head, images].
extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) round_heads(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const Task task(p);
  await_inputs();
  release_next_kernel();
  if (blockIdx.x / 2 % 2) round_values(p, task, shared, threadIdx.x / 32, threadIdx.x % 32);
  else round_keys(p, task, shared, threadIdx.x / 32, threadIdx.x % 32);
}
