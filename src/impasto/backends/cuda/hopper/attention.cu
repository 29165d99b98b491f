// Streaming attention: out = softmax(q k^T * scale) v, for one head and GROUPS x 64 queries a block.
//
// Each warpgroup takes 64 queries through blocks of BN keys, which all of them share. A warpgroup does its products and
// its exponentials in turn; RESIDENT blocks on a processor make three or four warpgroups, and so keep the tensor cores
// and the special-function units busy at once.
//
// A softmax may subtract any number from a row, so the first block's maximum serves for as long as no exponential
// overflows 16 bits. That saves a quarter of the instructions. A warpgroup that sees one overflow does that block again,
// and follows the maximum from there on.
//
// Where the last round of blocks would leave most of the card idle, those blocks are halved: each takes 64 queries, its
// two warpgroups take half of every block of keys, and they add up their results at the end.
//
// With one stage there is one block of keys. Results then take the scores' registers, and more blocks fit a processor.
//
// The tensor maps are [images, tokens, heads, HEAD], read in runs of 64 columns, so the copy engine pads the queries
// with zeros and clips the result. Padding is slow, so keys and values are mapped as one wide head: the columns past
// this head's meet the queries' zeros, or are not multiplied at all.
//
// attention.py puts before this: HEAD, BN, GROUPS, RESIDENT, STAGES, HALVES, GUESSES and BF16; ptx.cuh; the wgmma
// functions; schedule.cuh; and softmax.cuh.

constexpr int RING = RUNS * Q_RUN, SLOT_BYTES = 2 * RUNS * KEY_RUN;  // a slot has keys, then values
constexpr int FULL = RING + STAGES * SLOT_BYTES, EMPTY = FULL + 8 * STAGES;

constexpr int JOIN_BARRIER = 1, GROUP_BARRIER = 2;

struct Task {
  int query, head, image;
  bool halved;

  INLINE explicit Task(const Params& p) : halved(HALVES && blockIdx.x >= p.whole) {
    const uint32 across = (p.queries + 64 * GROUPS - 1) / (64 * GROUPS), late = halved ? blockIdx.x - p.whole : 0;
    const uint32 tile = halved ? p.whole + late / 2 : blockIdx.x;
    query = tile % across * GROUPS * 64 + late % 2 * 64, head = tile / across % p.heads, image = tile / across / p.heads;
  }
};

INLINE void fetch(const Params& p, const Task& task, uint32 shared, int block) {
  const uint32 slot = shared + RING + block % STAGES * SLOT_BYTES, full = shared + FULL + block % STAGES * 8;
  barrier_expect(full, SLOT_BYTES + (block ? 0 : RING));
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (!block) copy_box(shared + run * Q_RUN, p.q, full, 64 * run, task.head, task.query, task.image);
    const int column = task.head * HEAD + 64 * run;
    copy_box(slot + run * KEY_RUN, p.k, full, column, 0, block * BN, task.image);
    copy_box(slot + (RUNS + run) * KEY_RUN, p.v, full, column, 0, block * BN, task.image);
  }
}

// One warpgroup's pass over KEYS of each block's keys.
template <int KEYS>
INLINE void attend(const Params& p, const Task& task, uint32 shared, int warp, int lane, Mixed& out, Softmax& softmax) {
  const int group = warp / 4, blocks = STAGES == 1 ? 1 : (p.keys + BN - 1) / BN, first_key = KEYS < BN ? group * KEYS : 0;
  const uint64 q = operand_at(shared + (KEYS < BN ? 0 : group * 8192));
  uint32 block = 0;
  bool follows = false;
#pragma unroll 1
  do {
    const uint32 keys = shared + RING + block % STAGES * SLOT_BYTES + first_key * 128;
    const bool exact = !GUESSES || follows || !block;
    Scores<KEYS> scores;
    Shares<KEYS> shares;
    barrier_wait(shared + FULL + block % STAGES * 8, block / STAGES & 1);
    issue_scores(scores, q, operand_at(keys));
    wgmma_wait<0>();
    pin(scores);
    mask(scores, p.keys - int(block * BN) - first_key, lane);
    if (exact) softmax.raise(scores, p.scale);
    if (exact && STAGES > 1) softmax.rescale(out);
    softmax.exponentiate(scores, p.scale);
    narrow(shares, scores);
    if (GUESSES && named_any(GROUP_BARRIER + group, 128, !exact && softmax.overflows())) {
      follows = true;
      continue;
    }
    softmax.commit();
    issue_mix(out, shares, keys + RUNS * KEY_RUN);
    wgmma_wait<0>();
    pin(out);
    if (lane == 0) barrier_arrive(shared + EMPTY + block % STAGES * 8);

    // The slot of the block before this one is refilled, since the other warpgroups have most likely left it.
    if (warp == 0 && block && block - 1 + STAGES < blocks) {
      barrier_wait(shared + EMPTY + (block - 1) % STAGES * 8, (block - 1) / STAGES & 1);
      if (elected()) fetch(p, task, shared, block - 1 + STAGES);
    }
    __syncwarp();
    ++block;
  } while (block < blocks);
}

// Adds the second warpgroup's half to the first's, through the ring.
INLINE void join(char* memory, int group, Mixed& out, Softmax& softmax) {
  float4* place = reinterpret_cast<float4*>(memory + RING) + threadIdx.x % 128;
  named_sync(JOIN_BARRIER, 256);
  if (group) softmax.save<128>(out, place);
  named_sync(JOIN_BARRIER, 256);
  if (!group) softmax.merge<128>(out, place);
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS, RESIDENT) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = warp / 4;
  const Task task(p);
  const int groups = task.halved ? 2 : min(GROUPS, (p.queries - task.query + 63) / 64);
  if (warp == 2 && elected()) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v), prefetch_map(p.out);
  open_ring<STAGES>(shared + FULL, shared + EMPTY, groups, warp);
  if (group >= groups || task.query >= p.queries) return;
  if (warp == 0 && elected())
    for (int block = 0; block < STAGES && block * BN < p.keys; ++block) fetch(p, task, shared, block);
  __syncwarp();

  Mixed out = {};
  Softmax softmax;
  if (task.halved) {
    attend<HALVES ? BN / 2 : BN>(p, task, shared, warp, lane, out, softmax);
    join(memory, group, out, softmax);
    if (group) return;
  } else {
    attend<BN>(p, task, shared, warp, lane, out, softmax);
  }
  softmax.store(out, p, shared + warp * 2048, 0, task.head, task.query + 16 * warp, task.image, lane);
}
