// Attention for heads of 128 in 8 bits: q k^T in int8, and the shares times the values in e4m3.
//
// While the tensor cores work they leave few cycles to other instructions, so a score gets only two. There is no
// exponential: the bits of a float32 are close to its logarithm, so one integer multiply-add turns a score into the bits
// of its share, which is then rounded to e4m3. That errs by 3.1%, where rounding the true exponential errs by 2.7%. Most
// of it is won back by counting down from each block's own maximum, whose share is exact.
//
// The tensor cores keep only about 13 bits of an FP8 sum, so each block's product starts from zero, and is weighed and
// added up in float32. The values' rows of ones give the sum of the shares as they were rounded.
//
// Blocks take tiles of 128 queries as schedule.cuh says. Two warpgroups round 64 queries each, and take
// turns at the tensor cores. A turn mixes the values of one block, which may be the last of the tile before, and scores
// the keys of the next. A slot of the ring holds what one turn reads.
//
// eight_bit_attention.py puts before this: STAGES and BF16; ptx.cuh; the wgmma functions; schedule.cuh; and
// rounded_heads.cuh.

constexpr int TILE = 128, QUERY_SLAB = 16 * TILE, RING = 8 * QUERY_SLAB;  // the queries come first
constexpr int FULL = RING + STAGES * RECORD, EMPTY = FULL + 8 * STAGES;
constexpr int TURN_BARRIER = 1;       // named barriers, one for each warpgroup
constexpr float OCTAVE = 1 << 23;     // a level is a logarithm, counted in the lowest bit of a float32
constexpr float TOP = 0x43e00000;     // the bits of 448. At this point of its octave a share's error is the average one
constexpr float SLACK = 24 * OCTAVE;  // by which a block's maximum may exceed the level that the sums refer to
constexpr float REACH = 60 * OCTAVE;  // while all levels are this near zero, no share's bits can go below zero
constexpr float DEPTH = 25 * OCTAVE;  // so far below the maximum a share is zero

using Scores = int[PART / 2];
using Shares = uint32[PART / 32][4];
using Product = float[VALUE_ROWS / 2];

INLINE const uint16* queries_of(const Params& p, const Tile& tile) {
  return p.q + int64(tile.image) * p.queries * p.q_stride + tile.head * HEAD;
}

INLINE void copy_bytes(uint32 to, const char* from, uint32 bytes, uint32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

INLINE void copy_bytes_to_pair(uint32 to, const char* from, uint32 bytes, uint32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(uint16(3)) : "memory");
}

// Describes rows without a swizzle to wgmma, in slabs of 16 bytes a row. `at` is their address over 16.
template <int SLAB_BYTES>
INLINE uint64 slabs_at(uint32 at) {
  uint64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(at + (SLAB_BYTES / 16 << 16)), "n"(128 / 16));
  return descriptor;
}

template <class T, int N>
INLINE void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// The first turn has no values of its own and the last no keys. They get some, and their results count for nothing.
// Where a pair reads the same records, one block fetches the keys for both and the other the values.
INLINE void feed(const Params& p, uint32 shared) {
  struct Source {
    uint32 record;
    bool is_shared;
  };
  const Schedule& s = p.schedule;
  Ring<STAGES> ring;
  const auto fetch = [&](Source from, int start, int bytes, int fetcher) {
    const uint32 to = shared + RING + ring.slot * RECORD + start, full = shared + FULL + 8 * ring.slot;
    const char* address = p.records + uint64(from.record) * RECORD + start;
    if (!from.is_shared) copy_bytes(to, address, bytes, full);
    else if (blockIdx.x % 2 == fetcher) copy_bytes_to_pair(to, address, bytes, full);
  };
  const auto fill = [&](Source keys, Source values) {
    barrier_wait(shared + EMPTY + 8 * ring.slot, ring.parity ^ 1);
    barrier_expect(shared + FULL + 8 * ring.slot, RECORD);
    fetch(keys, 0, VALUES, 0), fetch(values, VALUES, RECORD - VALUES, 1);
    ring.next();
  };
  Source earlier = {0, false};
#pragma unroll 1
  for (int index = 0; Piece(s, index).exists(); ++index) {
    const Piece piece(s, index);
    Source source = {piece.tile(s).key_head * s.blocks.value + piece.first, piece.shares_keys(s)};
#pragma unroll 1
    for (int left = piece.end - piece.first; left; --left, earlier = source, ++source.record) fill(source, earlier);
  }
  fill(earlier, earlier);
  barrier_wait(shared + EMPTY + 8 * ring.slot, ring.parity ^ 1);
  barrier_expect(shared + FULL + 8 * ring.slot, 0);  // every turn waits for the next one's slot
  close_ring(shared + EMPTY, ring);
}

// A thread has parts of two rows, 8 apart.
struct Queries {
  float scale[2] = {};    // from a product with a key of scale 1 to a level
  float longest_key = 0;  // the square of the length up to which a key's levels are within REACH

  INLINE void round(const Params& p, int index, char* memory, int warp, int lane) {
    const Tile tile = Piece(p.schedule, index).tile(p.schedule);
    Tokens tokens;
    Rotated queries;
    load_tokens(tokens, queries_of(p, tile), p.q_stride, tile.query + 16 * warp, p.queries, lane);
    if (const Piece piece(p.schedule, index + 1); piece.exists()) {
      const Tile next = piece.tile(p.schedule);
      const int64 token = min(next.query + 16 * warp + lane / 2, p.queries - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(queries_of(p, next) + token * p.q_stride + lane % 2 * 64));
    }
    rotate(queries, tokens, lane);
    const float to_level = p.scale * (OCTAVE / HEAD);
    longest_key = __fdividef(REACH * REACH, to_level * to_level * longest(queries));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float largest = lanes_max<2>(largest_magnitude(queries[row])), factor = __fdividef(127.0f, largest);
      scale[row] = largest * (to_level / 127);
#pragma unroll
      for (int slab = 0; slab < 8; ++slab) {
        uint32* rows = reinterpret_cast<uint32*>(memory + slab * QUERY_SLAB + 16 * (16 * warp + 8 * row));
        rows[lane] = round_to_int8(queries[row], slab, factor);
      }
    }
    publish_to_async();
  }
};

// The sums over the blocks so far, as if every share had been counted down from `level`.
struct Sums {
  float mixed[HEAD / 2] = {}, total[2] = {}, level[2] = {};

  // The next block then multiplies the sums by zero.
  INLINE void clear() { level[0] = level[1] = -3e38f; }

  INLINE void make_room(const float (&most)[2]) {
    if (!__any_sync(~0u, fmaxf(most[0] - level[0], most[1] - level[1]) > SLACK)) return;
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float higher = fmaxf(level[row], most[row]);
      decay[row] = fast_exp2((level[row] - higher) / OCTAVE);
      level[row] = higher, total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i] *= decay[i / 2 % 2];
  }

  INLINE void add(const Product& product, const float (&most)[2], float value_scale) {
    const float weight[2] = {fast_exp2((most[0] - level[0]) / OCTAVE), fast_exp2((most[1] - level[1]) / OCTAVE)};
    const float scaled[2] = {weight[0] * value_scale, weight[1] * value_scale};
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i] = fmaf(product[i], scaled[i / 2 % 2], mixed[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) total[row] = fmaf(product[HEAD / 2 + 2 * row], weight[row], total[row]);
  }

  INLINE void save(float4* place) const {
    place[0] = {level[0], level[1], total[0], total[1]};
#pragma unroll
    for (int i = 0; i < HEAD / 2; i += 4) place[32 + 8 * i] = {mixed[i], mixed[i + 1], mixed[i + 2], mixed[i + 3]};
  }

  INLINE void merge(const float4* place) {
    const float4 other = place[0];
    const float higher[2] = {fmaxf(level[0], other.x), fmaxf(level[1], other.y)};
    const float own[2] = {fast_exp2((level[0] - higher[0]) / OCTAVE), fast_exp2((level[1] - higher[1]) / OCTAVE)};
    const float upper = fast_exp2((other.x - higher[0]) / OCTAVE), lower = fast_exp2((other.y - higher[1]) / OCTAVE);
    total[0] = fmaf(total[0], own[0], upper * other.z), total[1] = fmaf(total[1], own[1], lower * other.w);
#pragma unroll
    for (int i = 0; i < HEAD / 2; i += 4) {
      const float4 part = place[32 + 8 * i];
      mixed[i] = fmaf(mixed[i], own[0], upper * part.x), mixed[i + 1] = fmaf(mixed[i + 1], own[0], upper * part.y);
      mixed[i + 2] = fmaf(mixed[i + 2], own[1], lower * part.z), mixed[i + 3] = fmaf(mixed[i + 3], own[1], lower * part.w);
    }
  }

  INLINE void finish(const Params& p, const Piece& piece, int warp, int lane) {
    finish_piece(
        p.schedule, piece, warp, lane, [&](float4* place) { save(place); }, [&](float4* place) { merge(place); },
        [&](const Tile& tile) { store(p, tile, warp, lane); });
  }

  INLINE void store(const Params& p, const Tile& tile, int warp, int lane) const {
    const float4* means = reinterpret_cast<const float4*>(p.means + tile.key_head * HEAD + result_channel(0, lane));
    const float share[2] = {__fdividef(1.0f, total[0]), __fdividef(1.0f, total[1])};
    const int query = tile.query + 16 * warp + lane / 4;
    uint16* out = p.out + (int64(tile.image) * p.queries + query) * p.out_stride + tile.head * HEAD + result_channel(0, lane);
    float4 all[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) all[i] = __ldca(means + i / 2 * 4 + i % 2);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const float4 low = all[2 * run], high = all[2 * run + 1];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto at = [&](int i, float mean) { return fmaf(mixed[16 * run + i % 4 * 4 + 2 * row + i / 4], share[row], mean); };
        const uint4 eight = {pack(at(0, low.x), at(1, low.y)), pack(at(2, low.z), at(3, low.w)),
                             pack(at(4, high.x), at(5, high.y)), pack(at(6, high.z), at(7, high.w))};
        if (query + 8 * row < p.queries) *reinterpret_cast<uint4*>(out + 8 * row * p.out_stride + 16 * run) = eight;
      }
    }
  }
};

// A thread's scores for one part of a block of keys.
struct Part {
  Scores scores;
  int own[2];  // the highest in each row
  float scale[2];

  INLINE void issue(uint32 queries, uint32 keys) {
    const uint64 q = slabs_at<QUERY_SLAB>(queries), k = slabs_at<KEY_SLAB>(keys);
    wgmma_begin();
    first_scores(scores, q, k);
#pragma unroll
    for (int i = 1; i < HEAD / 32; ++i) more_scores(scores, q + i * QUERY_SLAB / 8, k + i * KEY_SLAB / 8);
    wgmma_commit();
  }

  INLINE void find_highest(const Queries& queries, float key_scale) {
    pin(scores);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int highest = max(scores[2 * row], scores[2 * row + 1]);
#pragma unroll
      for (int i = 4 + 2 * row; i < PART / 2; i += 4) highest = max(max(highest, scores[i]), scores[i + 1]);
      own[row] = highest, scale[row] = queries.scale[row] * key_scale;
    }
  }

  // Lifts the scores that are so low that their bits would wrap around. Their shares stay zero.
  INLINE void limit_depth() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int lowest = own[row] - 1 - int(fminf(__fdividef(DEPTH, scale[row]), 1 << 23));
#pragma unroll
      for (int i = 0; i < PART / 4; ++i) scores[i / 2 * 4 + 2 * row + i % 2] = max(scores[i / 2 * 4 + 2 * row + i % 2], lowest);
    }
  }

  INLINE float level(int row) const { return __fmul_rn(float(own[row]), scale[row]); }

  INLINE void share(Shares& shares, const float (&most)[2]) const {
    uint32 times[2], plus[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      times[row] = __float2int_rn(fminf(scale[row], DEPTH));
      plus[row] = __float2int_rn(TOP + fmaxf(level(row) - most[row], -DEPTH)) - own[row] * times[row];
      asm("" : "+r"(plus[row]));  // or each score takes a subtraction too
    }
#pragma unroll
    for (int i = 0; i < PART / 8; ++i) {
      const int* some = scores + i / 2 * 8 + i % 2 * 2;
      const auto at = [&](int apart) { return __uint_as_float(some[apart] * times[i % 2] + plus[i % 2]); };
      shares[i / 4][i % 4] = pack_fp8(at(0), at(1), at(4), at(5));
    }
  }
};

// The block whose values the next turn mixes.
struct Pending {
  Shares shares[2] = {};
  float most[2] = {}, value_scale = 0;

  INLINE void take(Part (&parts)[2], const Scales& scales, const Queries& queries) {
    if (__any_sync(~0u, scales.longest > queries.longest_key)) parts[0].limit_depth(), parts[1].limit_depth();
#pragma unroll
    for (int row = 0; row < 2; ++row) most[row] = fmaxf(parts[0].level(row), parts[1].level(row));
#pragma unroll
    for (int i = 0; i < 4; ++i) most[i % 2] = fmaxf(most[i % 2], __shfl_xor_sync(~0u, most[i % 2], 1 + i / 2));
    parts[0].share(shares[0], most), parts[1].share(shares[1], most);
    value_scale = scales.values;
  }

  // Each part is a group of products.
  INLINE void issue(Product& product, uint32 values) const {
    const uint64 v = slabs_at<VALUE_SLAB>(values);
    wgmma_begin();
    first_values(product, shares[0][0], v);
#pragma unroll
    for (int i = 1; i < BLOCK / 32; ++i) {
      more_values(product, shares[i / 4][i % 4], v + i * VALUE_SLAB / 8);
      if (i % 4 == 3) wgmma_commit();
    }
  }
};

// Registers are short. The first part's scores take the place of its shares, and the second's that of the product.
// ptxas moves the sum of the product on to its first use, so the store has to come right after it.
INLINE void attend(const Params& p, char* memory, int warp, int lane) {
  const uint32 shared = __cvta_generic_to_shared(memory), base = __shfl_sync(~0u, (shared & 0x3ffff) / 16, 0);
  const int mine = TURN_BARRIER + warp / 4, other = TURN_BARRIER + (warp / 4 ^ 1);
  Ring<STAGES> ring;
  Queries queries;
  Sums sums;
  Pending pending;
  uint32 own_scales = SCALES + lane % 4 * sizeof(Scales), releases = lane < 2;
  asm volatile("" : "+r"(own_scales), "+r"(releases));  // or they are worked out again in every turn
  if (warp >= 4) named_arrive(other, 256);
#pragma unroll 1
  for (int index = 0, left = 0;; --left) {  // `left` counts the blocks before the piece `index` starts
    Part parts[2];
    Product product;
    const uint32 slot = RING + ring.slot * RECORD, empty = shared + EMPTY + 8 * ring.slot, keys = base + slot / 16;
    if (left == 0) {
      if (Piece(p.schedule, index).exists()) queries.round(p, index, memory, warp, lane);
      if (index == 0) barrier_wait(shared + FULL, 0);
      else if (lane < 4) prefetch_l1(p.means + Piece(p.schedule, index - 1).tile(p.schedule).key_head * HEAD + 32 * lane);
    }
    named_sync(mine, 256);
    pending.issue(product, keys + VALUES / 16);
    wgmma_wait<1>();
    parts[0].issue(base + warp / 4 * 64, keys);
    sums.make_room(pending.most);
    const Scales scales = *reinterpret_cast<const Scales*>(memory + slot + own_scales);
    ring.next();
    wgmma_wait<1>();
    pin(product);
    sums.add(product, pending.most, pending.value_scale);
    if (left == 0) {
      named_arrive(other, 256);  // early, so that the other warpgroup does not wait for the store
      if (index) sums.finish(p, Piece(p.schedule, index - 1), warp, lane);
      sums.clear();
    }
    parts[1].issue(base + warp / 4 * 64, keys + PART_BYTES / 16);
    if (left) named_arrive(other, 256);
    wgmma_wait<1>();
    parts[0].find_highest(queries, scales.keys[0]), pin(parts[0].own);
    barrier_wait(shared + FULL + 8 * ring.slot, ring.parity);  // its loop keeps ptxas from moving the next wait up
    wgmma_wait<0>();
    if (releases) barrier_arrive(in_block(empty, lane));
    parts[1].find_highest(queries, scales.keys[1]);
    pending.take(parts, scales, queries);
    if (left == 0) {
      const Piece piece(p.schedule, index++);
      if (!piece.exists()) break;
      left = piece.end - piece.first;
    }
  }
  if (warp < 4) named_sync(mine, 256);  // takes the turn that the other warpgroup's last product handed over
}

extern "C" __global__ void __launch_bounds__(384, 1) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  open_ring<STAGES>(shared + FULL, shared + EMPTY, 2, warp, true);

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0 && elected()) feed(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    attend(p, memory, warp - 4, lane);
  }
}
