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
// attention.py puts before this: HEAD, BN, GROUPS, RESIDENT, STAGES and BF16; ptx.cuh; the three wgmma functions; and
// softmax.cuh.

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

  Mixed out = {};
  Softmax softmax;
  const uint64 q = operand_at(shared + warp / 4 * 8192);
  uint32 block = 0;
#pragma unroll 1
  do {
    const uint32 slot = shared + RING + block % STAGES * SLOT_BYTES;
    Scores scores;
    Shares shares;
    barrier_wait(shared + FULL + block % STAGES * 8, block / STAGES & 1);
    issue_scores(scores, q, operand_at(slot));
    wgmma_wait<0>();
    pin(scores);
    softmax.take(scores, p.scale, p.keys - int(block * BN), lane);
    softmax.prepare(out, shares, scores);
    issue_mix(out, shares, slot + RUNS * KEY_RUN);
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
  softmax.store(out, p, shared + warp * 2048, 0, first_query + 16 * warp, lane);
}
