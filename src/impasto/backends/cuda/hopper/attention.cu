// Streaming attention: out = softmax(q k^T * scale) v, for one head and GROUPS x 64 queries a block.
//
// Each warpgroup takes 64 queries through blocks of BN keys, which all of them share. A warpgroup does its products and
// its exponentials in turn; RESIDENT blocks on a processor make three or four warpgroups, and so keep the tensor cores
// and the special-function units busy at once. At head size 40 the exponentials are the limit.
//
// The tensor maps are [images, tokens, heads, HEAD], read in runs of 64 columns, so the copy engine pads the queries
// with zeros and clips the result. Padding is slow, so keys and values are mapped as one wide head: the columns past
// this head's meet the queries' zeros, or are not multiplied at all.
//
// attention.py puts before this: HEAD, BN, GROUPS, RESIDENT, STAGES and BF16; ptx.cuh; and the three wgmma functions.

struct Params {  // mirrored in attention.py
  TensorMap q, k, v, out;
  int queries, keys;
  float scale;  // with log2(e)
};

constexpr int RUNS = (HEAD + 63) / 64;
constexpr int Q_RUN = GROUPS * 64 * 128, KEY_RUN = BN * 128;
constexpr int RING = RUNS * Q_RUN, SLOT_BYTES = 2 * RUNS * KEY_RUN;  // a slot has keys, then values
constexpr int FULL = RING + STAGES * SLOT_BYTES, EMPTY = FULL + 8 * STAGES;

INLINE void fetch(const Params& p, uint32 shared, int block) {
  const uint32 slot = shared + RING + block % STAGES * SLOT_BYTES, full = shared + FULL + block % STAGES * 8;
  barrier_expect(full, SLOT_BYTES + (block ? 0 : RING));
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (!block) copy_box(shared + run * Q_RUN, p.q, full, 64 * run, blockIdx.y, blockIdx.x * GROUPS * 64, blockIdx.z);
    const int column = blockIdx.y * HEAD + 64 * run;
    copy_box(slot + run * KEY_RUN, p.k, full, column, 0, block * BN, blockIdx.z);
    copy_box(slot + (RUNS + run) * KEY_RUN, p.v, full, column, 0, block * BN, blockIdx.z);
  }
}

template <int N>
INLINE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS, RESIDENT) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, blocks = (p.keys + BN - 1) / BN;
  const int first_query = blockIdx.x * GROUPS * 64, groups = min(GROUPS, (p.queries - first_query + 63) / 64);
  if (threadIdx.x == 32) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v), prefetch_map(p.out);
  if (threadIdx.x < STAGES) {
    barrier_init(shared + FULL + 8 * lane, 1);
    barrier_init(shared + EMPTY + 8 * lane, 4 * groups);
    publish_barriers();
  }
  __syncthreads();
  await_inputs();
  release_next_kernel();
  if (warp / 4 >= groups) return;
  if (threadIdx.x == 0)
    for (int block = 0; block < min(STAGES, blocks); ++block) fetch(p, shared, block);
  __syncwarp();

  float out[HEAD / 2] = {}, most[2] = {-1e30f, -1e30f}, total[2] = {};  // a thread has parts of two rows, 8 apart
  const uint64 q = operand_at(shared + warp / 4 * 8192);
  uint32 block = 0;
#pragma unroll 1
  do {
    const uint32 slot = shared + RING + block % STAGES * SLOT_BYTES;
    const uint64 k = operand_at(slot), v = operand_at(slot + RUNS * KEY_RUN, 1024, KEY_RUN);
    float scores[BN / 2];
    barrier_wait(shared + FULL + block % STAGES * 8, block / STAGES & 1);
    wgmma_begin();
    first_scores(scores, q, k);
#pragma unroll
    for (int i = 1; i < (HEAD + 15) / 16; ++i)
      more_scores(scores, q + i / 4 * Q_RUN / 16 + i % 4 * 2, k + i / 4 * KEY_RUN / 16 + i % 4 * 2);
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);

    if (const int left = p.keys - int(block * BN); left < BN) {
#pragma unroll
      for (int i = 0; i < BN / 2; ++i)
        if (i / 4 * 8 + i % 2 >= left - lane % 4 * 2) scores[i] = -3e38f;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < BN / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float higher = fmaxf(even, odd);
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = fmaxf(most[row], p.scale * fmaxf(higher, __shfl_xor_sync(~0u, higher, 2)));
      const float decay = fast_exp2(most[row] - higher);
      most[row] = higher, total[row] *= decay;
#pragma unroll
      for (int i = 2 * row; i < HEAD / 2; i += 4) out[i] *= decay, out[i + 1] *= decay;
    }
    uint32 shares[BN / 16][4];
#pragma unroll
    for (int i = 0; i < BN / 4; ++i) {
      const float a = fast_exp2(fmaf(scores[2 * i], p.scale, -most[i % 2]));
      const float b = fast_exp2(fmaf(scores[2 * i + 1], p.scale, -most[i % 2]));
      total[i % 2] += a + b;
      shares[i / 4][i % 4] = pack(a, b);
    }
    pin(out);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < BN / 16; ++i) mix_values(out, shares[i], v + i * 128);
    wgmma_commit();
    wgmma_wait<0>();
    pin(out);
    if (lane == 0) barrier_arrive(shared + EMPTY + block % STAGES * 8);

    // The slot of the block before this one is refilled, since the other warpgroups have most likely left it.
    if (threadIdx.x == 0 && block && block - 1 + STAGES < blocks) {
      barrier_wait(shared + EMPTY + (block - 1) % STAGES * 8, (block - 1) / STAGES & 1);
      fetch(p, shared, block - 1 + STAGES);
    }
    __syncwarp();
  } while (++block < blocks);

  // Each warp's result leaves through the place of its queries.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    total[row] += __shfl_xor_sync(~0u, total[row], 1);
    total[row] = __fdividef(1.0f, total[row] + __shfl_xor_sync(~0u, total[row], 2));
  }
  const uint32 rows = shared + warp * 2048;
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) {
    const float* four = out + 4 * i;
    store_fragment(rows + i / 8 * Q_RUN + lane % 16 * 128 + ((i ^ lane) & 7) * 16,
                   pack(four[0] * total[0], four[1] * total[0]), pack(four[2] * total[1], four[3] * total[1]));
  }
  publish_to_async();
  __syncwarp();
  if (lane == 0) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) store_box(rows + run * Q_RUN, p.out, 64 * run, blockIdx.y, first_query + 16 * warp, blockIdx.z);
    await_stores();
  }
}
