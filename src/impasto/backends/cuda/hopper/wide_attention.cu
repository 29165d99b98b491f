// Streaming attention for the VAE's head of 2 x HEAD columns, whose results would fill a processor's registers.
//
// A cluster of two blocks takes 128 queries, and each block has half of the columns of q, k, v and out. Each thus gets
// partial scores, which its warps swap with their twins in the other block. Both add up the same two numbers, and so
// compute the same softmax. The swap and the exponentials hide behind the product with the block of values before.
//
// attention.py puts before this: HEAD, BN, GROUPS, STAGES and BF16; ptx.cuh; the wgmma functions; schedule.cuh; softmax.cuh.

constexpr int SLOT_BYTES = RUNS * KEY_RUN, INBOX_BYTES = 16 * BN * 4;
constexpr int SLOTS = RUNS * Q_RUN;  // a ring of keys, then a ring of values
constexpr int INBOXES = SLOTS + 2 * STAGES * SLOT_BYTES;
constexpr int FULL = INBOXES + 8 * INBOX_BYTES, EMPTY = FULL + 16 * STAGES, ARRIVED = EMPTY + 16 * STAGES, READ = ARRIVED + 64;
constexpr int KEYS = 0, VALUES = 1;
static_assert(GROUPS == 2);

struct Rings {
  uint32 shared;

  INLINE static int index(int ring, uint32 block) { return ring * STAGES + block % STAGES; }
  INLINE uint32 slot(int ring, uint32 block) const { return shared + SLOTS + index(ring, block) * SLOT_BYTES; }
  INLINE uint32 barrier(int kind, int ring, uint32 block) const { return shared + kind + 8 * index(ring, block); }

  INLINE uint32 await(int ring, uint32 block) const {
    barrier_wait(barrier(FULL, ring, block), block / STAGES & 1);
    return slot(ring, block);
  }

  INLINE void release(int ring, uint32 block, int lane) const {
    if (lane == 0) barrier_arrive(barrier(EMPTY, ring, block));
  }
};

INLINE void feed(const Params& p, const Rings& rings, int ring, int column) {
#pragma unroll 1
  for (uint32 block = 0; block * BN < p.keys; ++block) {
    const uint32 full = rings.barrier(FULL, ring, block);
    const bool with_queries = ring == KEYS && !block;
    barrier_wait(rings.barrier(EMPTY, ring, block), ~(block / STAGES) & 1);
    barrier_expect(full, SLOT_BYTES + with_queries * SLOTS);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (with_queries) copy_box(rings.shared + run * Q_RUN, p.q, full, column + 64 * run, blockIdx.y, blockIdx.x / 2 * 128, blockIdx.z);
      copy_box(rings.slot(ring, block) + run * KEY_RUN, ring == KEYS ? p.k : p.v, full,
               blockIdx.y * 2 * HEAD + column + 64 * run, 0, block * BN, blockIdx.z);
    }
  }
}

// One warp's end of the exchange with its twin.
struct Swap {
  char* memory;
  uint32 shared, other;
  int warp, lane;

  INLINE int inbox() const { return INBOXES + warp * INBOX_BYTES + lane * 16; }

  INLINE void send(const Scores<BN>& scores, uint32 block) const {
    if (lane == 0) barrier_expect(shared + ARRIVED + 8 * warp, INBOX_BYTES);
    barrier_wait(shared + READ + 8 * warp, ~block & 1);
#pragma unroll
    for (int i = 0; i < BN / 8; ++i) send_remote(other + inbox() + 512 * i, scores + 4 * i, other + ARRIVED + 8 * warp);
  }

  INLINE void receive(Scores<BN>& scores, uint32 block) const {
    barrier_wait(shared + ARRIVED + 8 * warp, block & 1);
#pragma unroll
    for (int i = 0; i < BN / 8; ++i) {
      const float4 part = *reinterpret_cast<const float4*>(memory + inbox() + 512 * i);
      float* four = scores + 4 * i;
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }

  INLINE void acknowledge() const {
    __syncwarp();
    if (lane == 0) barrier_arrive(other + READ + 8 * warp);
  }
};

INLINE void attend(const Params& p, const Rings& rings, const Swap& swap, int column) {
  const int warp = swap.warp, lane = swap.lane;
  const uint64 q = operand_at(rings.shared + warp / 4 * 8192);
  Mixed out = {};
  Scores<BN> scores;
  Shares<BN> shares;
  Softmax softmax;
  const auto score = [&](uint32 block) {
    issue_scores(scores, q, operand_at(rings.await(KEYS, block)));
    wgmma_wait<0>();
    pin(scores);
    rings.release(KEYS, block, lane);
    swap.send(scores, block);
  };
  const auto weigh = [&](uint32 block) {
    swap.receive(scores, block);
    mask(scores, p.keys - int(block * BN), lane);
    softmax.raise(scores, p.scale);
    softmax.exponentiate(scores, p.scale);
    softmax.commit();
    swap.acknowledge();
  };

  score(0);
  weigh(0);
  narrow(shares, scores);
  uint32 block = 1;
#pragma unroll 1
  for (; block * BN < p.keys; ++block) {
    score(block);
    issue_mix(out, shares, rings.await(VALUES, block - 1));
    weigh(block);
    pin(scores);
    wgmma_wait<0>();
    pin(out);
    rings.release(VALUES, block - 1, lane);
    if (__any_sync(~0u, softmax.decay[0] != 1 || softmax.decay[1] != 1)) softmax.rescale(out);
    narrow(shares, scores);
  }
  issue_mix(out, shares, rings.await(VALUES, block - 1));
  wgmma_wait<0>();
  pin(out);
  softmax.store(out, p, rings.shared + warp * 2048, column, blockIdx.y, blockIdx.x / 2 * 128 + 16 * warp, blockIdx.z, lane);
}

extern "C" __global__ void __launch_bounds__(384, 1) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory), rank = cluster_rank();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x < 8) {
    if (lane < 2 * STAGES) barrier_init(shared + FULL + 8 * lane, 1), barrier_init(shared + EMPTY + 8 * lane, 8);
    barrier_init(shared + ARRIVED + 8 * lane, 1);
    barrier_init(shared + READ + 8 * lane, 1);
    publish_barriers();
  }
  cluster_meet();
  await_inputs();
  release_next_kernel();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp < 2 && elected()) feed(p, {shared}, warp, rank * HEAD);
    cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    attend(p, {shared}, {memory, shared, in_block(shared, rank ^ 1), warp - 4, lane}, rank * HEAD);
    cluster_sync();  // the twin may still be signalling this block's barriers
  }
}
