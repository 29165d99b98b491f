// Attention for heads of 128, where the products are the limit: out = softmax(q k^T * scale) v.
//
// Blocks take tiles of 128 queries as schedule.cuh says. One thread feeds a ring of STAGES slots with keys and values
// alternately, half of each to both blocks of a pair, and runs ahead into the next tile. Two warpgroups hold 64 queries
// each, in registers, and take turns at the tensor cores: while one mixes a block of values and scores the next keys,
// the other exponentiates.
// Only EARLY of the runs of 16 values are mixed before the scoring and the rest after it, so a warpgroup can start on
// its exponentials, in the registers that the early runs have left, before its own turn ends.
//
// As in attention.cu, a row's maximum is kept for as long as it serves. The scores stay in registers beside their
// exponentials, so a warp that sees an overflow raises the maximum and does only the exponentials again.
//
// attention.py puts before this: HEAD, BN, GROUPS, STAGES and BF16; ptx.cuh; the wgmma functions; schedule.cuh;
// and softmax.cuh. The tensor maps are those of attention.cu.

constexpr int TILE_BYTES = RUNS * Q_RUN, SLOT_BYTES = RUNS * KEY_RUN;
constexpr int RESULT = TILE_BYTES, RING = 2 * TILE_BYTES;  // the queries come first
constexpr int FULL = RING + STAGES * SLOT_BYTES, EMPTY = FULL + 8 * (STAGES + 1);
constexpr int QUERIES = STAGES;  // the queries' barriers follow the ring's
constexpr int TURN_BARRIER = 1;  // named barriers, one for each warpgroup
constexpr int KEY_STEPS = BN / 16, EARLY = 3;  // 4 measured 2% slower
constexpr float LARGEST_SUM = BF16 ? 1e12f : 60000.0f;  // of one thread's exponentials in a block

using Queries = uint32[HEAD / 16][4];

INLINE void feed(const Params& p, uint32 shared) {
  const Schedule& s = p.schedule;
  Ring<STAGES> ring;
  for (int index = 0; Piece(s, index).exists(); ++index) {
    const Piece piece(s, index);
    const Tile tile = piece.tile(s);
    const bool shares_keys = piece.shares_keys(s);
    const int column = tile.head / s.group * HEAD, own = blockIdx.x % 2;
    barrier_wait(shared + EMPTY + 8 * QUERIES, index % 2 ^ 1);
    barrier_expect(shared + FULL + 8 * QUERIES, TILE_BYTES);
    for (int run = 0; run < RUNS; ++run)
      copy_box(shared + run * Q_RUN, p.q, shared + FULL + 8 * QUERIES, 64 * run, tile.head, tile.query, tile.image);
#pragma unroll 1
    for (int i = 2 * piece.first; i < 2 * piece.end; ++i, ring.next()) {
      const uint32 slot = shared + RING + ring.slot * SLOT_BYTES, full = shared + FULL + 8 * ring.slot;
      const TensorMap& map = i % 2 ? p.v : p.k;
      barrier_wait(shared + EMPTY + 8 * ring.slot, ring.parity ^ 1);
      barrier_expect(full, SLOT_BYTES);
      if (shares_keys) {
        copy_box_to_pair(slot + own * KEY_RUN, map, full, column + 64 * own, 0, i / 2 * BN, tile.image);
        continue;
      }
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        copy_box(slot + run * KEY_RUN, map, full, column + 64 * run, 0, i / 2 * BN, tile.image);
    }
  }
  close_ring(shared + EMPTY, ring);
}

// A warp's side of the ring.
struct Reader {
  uint32 shared;
  int lane;
  Ring<STAGES> ring;

  INLINE void await_next() const { barrier_wait(shared + FULL + 8 * ring.slot, ring.parity); }

  // Waits for the next slot, and gives its index.
  INLINE int take() {
    const int slot = ring.slot;
    await_next();
    ring.next();
    return slot;
  }
  INLINE uint32 address(int slot) const { return shared + RING + slot * SLOT_BYTES; }
  INLINE void release(int slot) const {
    if (lane < 2) barrier_arrive(in_block(shared + EMPTY + 8 * slot, lane));
  }
};

INLINE void load_queries(Queries& q, const Reader& reader, int warp, int round) {
  const uint32 shared = reader.shared;
  const int lane = reader.lane, row = 16 * warp + lane % 16;
  barrier_wait(shared + FULL + 8 * QUERIES, round);
#pragma unroll
  for (int i = 0; i < HEAD / 16; ++i)
    load_fragments(shared + i / 4 * Q_RUN + row * 128 + (((2 * i + lane / 16) ^ row) & 7) * 16, q[i]);
  publish_to_async();  // without it, the copy of the next queries can overtake the reads above
  __syncwarp();
  reader.release(QUERIES);
}

INLINE void score(Scores<BN>& scores, const Queries& q, uint32 keys) {
  const uint64 k = operand_at(keys);
  wgmma_begin();
  first_scores(scores, q[0], k);
#pragma unroll
  for (int i = 1; i < HEAD / 16; ++i) more_scores(scores, q[i], k + i / 4 * KEY_RUN / 16 + i % 4 * 2);
  wgmma_commit();
}

template <int FIRST, int END>
INLINE void mix(Mixed& out, const Shares<BN>& shares, uint32 values) {
  wgmma_begin();
#pragma unroll
  for (int i = FIRST; i < END; ++i) mix_values(out, shares[i], operand_at(values, 1024, KEY_RUN) + i * 128);
  wgmma_commit();
}

// Leaves the scores as they are. The exponentials' sum counts once it is committed.
template <int FIRST = 0, int END = KEY_STEPS>
INLINE void exponentiate(Shares<BN>& shares, const Scores<BN>& scores, float scale, Softmax& softmax) {
#pragma unroll
  for (int i = 4 * FIRST; i < 4 * END; ++i) {
    const float even = fast_exp2(fmaf(scores[2 * i], scale, -softmax.most[i % 2]));
    const float odd = fast_exp2(fmaf(scores[2 * i + 1], scale, -softmax.most[i % 2]));
    softmax.sum[i % 2] = i < 2 ? even + odd : softmax.sum[i % 2] + (even + odd);
    shares[i / 4][i % 4] = pack(even, odd);
    asm volatile("" : "+r"(shares[i / 4][i % 4])::"memory");  // as `pin` does
  }
}

INLINE void finish(const Params& p, const Piece& piece, Mixed& out, Softmax& softmax, uint32 shared, int warp, int lane) {
  const auto store = [&](const Tile& tile) {
    softmax.store(out, p, shared + RESULT + warp * 2048, 0, tile.head, tile.query + 16 * warp, tile.image, lane);
  };
  finish_piece(
      p.schedule, piece, warp, lane, [&](float4* place) { softmax.save<32>(out, place); },
      [&](float4* place) { softmax.merge<32>(out, place); }, store);
}

INLINE void attend(const Params& p, uint32 shared, int warp, int lane) {
  const int mine = TURN_BARRIER + warp / 4, other = TURN_BARRIER + (warp / 4 ^ 1);
  Reader reader{shared, lane};
  if (warp >= 4) named_arrive(other, 256);
#pragma unroll 1
  for (int index = 0; Piece(p.schedule, index).exists(); ++index) {
    const Piece piece(p.schedule, index);
    const int keys = min(piece.end * BN, p.keys) - piece.first * BN;
    Queries q;
    Scores<BN> scores;
    Shares<BN> shares;
    Mixed out = {};
    Softmax softmax;
    load_queries(q, reader, warp, index % 2);

    const int first = reader.take();
    named_sync(mine, 256);
    score(scores, q, reader.address(first));
    named_arrive(other, 256);
    wgmma_wait<0>();
    pin(scores);
    reader.release(first);
    mask(scores, keys, lane);
    softmax.raise(scores, p.scale);
    exponentiate(shares, scores, p.scale, softmax);
    softmax.commit();
#pragma unroll 1
    for (int left = keys - BN; left > 0; left -= BN) {
      const int values = reader.take(), keys = reader.take();
      named_sync(mine, 256);
      pin(out);
      mix<0, EARLY>(out, shares, reader.address(values));
      score(scores, q, reader.address(keys));
      mix<EARLY, KEY_STEPS>(out, shares, reader.address(values));
      named_arrive(other, 256);
      wgmma_wait<1>();
      pin(scores);
      reader.release(keys);
      mask(scores, left, lane);
      exponentiate<0, EARLY>(shares, scores, p.scale, softmax);
      reader.await_next();  // its loop keeps ptxas from moving the wait below ahead of those exponentials
      wgmma_wait<0>();
      pin(out);
      reader.release(values);
      exponentiate<EARLY>(shares, scores, p.scale, softmax);
      if (!__all_sync(~0u, softmax.sum[0] + softmax.sum[1] < LARGEST_SUM)) {
        softmax.raise(scores, p.scale), softmax.rescale(out);
        exponentiate(shares, scores, p.scale, softmax);
      }
      softmax.commit();
    }
    const int last = reader.take();
    named_sync(mine, 256);
    issue_mix(out, shares, reader.address(last));
    named_arrive(other, 256);
    wgmma_wait<0>();
    pin(out);
    reader.release(last);

    finish(p, Piece(p.schedule, index), out, softmax, shared, warp, lane);
    __syncwarp();
  }
  if (warp < 4) named_sync(mine, 256);  // takes the turn that the other warpgroup's last product handed over
}

extern "C" __global__ void __launch_bounds__(384, 1) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp == 2 && elected()) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v), prefetch_map(p.out);
  open_ring<QUERIES + 1>(shared + FULL, shared + EMPTY, 2, warp, true);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0 && elected()) feed(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    attend(p, shared, warp - 4, lane);
  }
}
