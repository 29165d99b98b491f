// Attention for heads of 128 in 8 bits: q k^T in int8, and the shares times the values in e4m3.
//
// At this speed the special-function units could not keep up with the exponentials, so there are none. The bits of a
// floating-point number are close to its logarithm: an e4m3 byte counts eighths of an octave. A score is scaled to those
// steps and rounded to a byte, and that byte is its share. This errs by 3.1%, where rounding the true exponential errs by
// 2.7%. It is won back by counting down from each block's own maximum, whose share is then exact.
//
// The tensor cores keep only about 13 bits of an FP8 sum, so each block's product starts from zero, and is weighed and
// added up in float32. The values' rows of ones give the sum of the shares as they were rounded.
//
// Blocks stay on their processors, and take tiles of 128 queries in turn. Two warpgroups round 64 queries each, and take
// turns at the tensor cores. A turn scores one block of keys and mixes the values of the block before it, which may be the
// last of the tile before. A slot of the ring holds what one turn reads.
//
// eight_bit_attention.py puts before this: STAGES and BF16; ptx.cuh; the wgmma functions; and rounded_heads.cuh.

constexpr int TILE = 128, QUERY_SLAB = 16 * TILE, RING = 8 * QUERY_SLAB;  // the queries come first
constexpr int FULL = RING + STAGES * RECORD, EMPTY = FULL + 8 * STAGES;
constexpr int TURN_BARRIER = 1;  // named barriers, one for each warpgroup
constexpr float STEPS = 8;   // in an octave
constexpr float TOP = 126;   // the byte of 448. At this point of its octave a byte's error is the average one
constexpr float SLACK = 24 * STEPS;  // by which a block's maximum may exceed the level that the sums refer to

using Scores = int[BLOCK / 2];
using Shares = uint32[BLOCK / 32][4];
using Product = float[VALUE_ROWS / 2];

INLINE int blocks_of(const Params& p) { return (p.keys + BLOCK - 1) / BLOCK; }

struct Tile {
  int query, head, image, key_head;  // the last counts on through the images

  INLINE Tile(const Params& p, uint32 unit) {
    const uint32 across = (p.queries + TILE - 1) / TILE, heads = unit / across;
    query = unit % across * TILE;
    head = heads % p.heads, image = heads / p.heads, key_head = heads / p.group;
  }
  INLINE const uint16* queries(const Params& p) const { return p.q + int64(image) * p.queries * p.q_stride + head * HEAD; }
};

INLINE void copy_bytes(uint32 to, const char* from, uint32 bytes, uint32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Describes rows without a swizzle, in slabs of 16 bytes a row. `at` is their address over 16.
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
INLINE void feed(const Params& p, uint32 shared) {
  Ring<STAGES> ring;
  const auto fill = [&](uint32 keys, uint32 values) {
    const uint32 slot = shared + RING + ring.slot * RECORD, full = shared + FULL + 8 * ring.slot;
    barrier_wait(shared + EMPTY + 8 * ring.slot, ring.parity ^ 1);
    barrier_expect(full, RECORD);
    copy_bytes(slot, p.records + uint64(keys) * RECORD, VALUES, full);
    copy_bytes(slot + VALUES, p.records + uint64(values) * RECORD + VALUES, RECORD - VALUES, full);
    ring.next();
  };
  uint32 earlier = 0;
#pragma unroll 1
  for (int unit = blockIdx.x; unit < p.tiles; unit += gridDim.x) {
    const uint32 first = Tile(p, unit).key_head * blocks_of(p);
#pragma unroll 1
    for (uint32 record = first; record < first + blocks_of(p); earlier = record++) fill(record, earlier);
  }
  fill(earlier, earlier);
}

// A thread has parts of two rows, 8 apart.
struct Rows {
  float scale[2];  // from a product with a key of scale 1 to steps

  INLINE void round_queries(const Params& p, int unit, char* memory, int warp, int lane) {
    const Tile tile(p, unit);
    Tokens tokens;
    Rotated queries;
    load_tokens(tokens, tile.queries(p), p.q_stride, tile.query + 16 * warp, p.queries, lane);
    if (unit + gridDim.x < p.tiles) {
      const Tile next(p, unit + gridDim.x);
      const int64 token = min(next.query + 16 * warp + lane / 2, p.queries - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(next.queries(p) + token * p.q_stride + lane % 2 * 64));
    }
    rotate(queries, tokens, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float largest = lanes_max<2>(largest_magnitude(queries[row])), factor = __fdividef(127.0f, largest);
      scale[row] = largest * (p.scale * (STEPS / 127 / HEAD));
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
  float mixed[HEAD / 2], total[2], level[2];
  float weight[2] = {}, value_scale = 0;  // of the block whose product comes next

  INLINE void clear() {
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i] = 0;
    total[0] = total[1] = 0, level[0] = level[1] = -1e30f;
  }

  INLINE void add(const Product& product) {
    const float scaled[2] = {weight[0] * value_scale, weight[1] * value_scale};
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i] = fmaf(product[i], scaled[i / 2 % 2], mixed[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) total[row] = fmaf(product[HEAD / 2 + 2 * row], weight[row], total[row]);
  }

  INLINE void expect(const float (&most)[2], float scale) {
    if (__any_sync(~0u, fmaxf(most[0] - level[0], most[1] - level[1]) > SLACK)) {
      float decay[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float higher = fmaxf(level[row], most[row]);
        decay[row] = fast_exp2((level[row] - higher) / STEPS);
        level[row] = higher, total[row] *= decay[row];
      }
#pragma unroll
      for (int i = 0; i < HEAD / 2; ++i) mixed[i] *= decay[i / 2 % 2];
    }
    weight[0] = fast_exp2((most[0] - level[0]) / STEPS), weight[1] = fast_exp2((most[1] - level[1]) / STEPS);
    value_scale = scale;
  }

  INLINE void store(const Params& p, const Tile& tile, int warp, int lane) const {
    const float4* means = reinterpret_cast<const float4*>(p.means + tile.key_head * HEAD) + lane % 4 * 2;
    const float share[2] = {__fdividef(1.0f, total[0]), __fdividef(1.0f, total[1])};
    const int query = tile.query + 16 * warp + lane / 4;
    uint16* out = p.out + (int64(tile.image) * p.queries + query) * p.out_stride + tile.head * HEAD + lane % 4 * 8;
    float4 all[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) all[i] = __ldcg(means + i / 2 * 8 + i % 2);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const float4 low = all[2 * run], high = all[2 * run + 1];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto at = [&](int i, float mean) { return fmaf(mixed[16 * run + i % 4 * 4 + 2 * row + i / 4], share[row], mean); };
        const uint4 eight = {pack(at(0, low.x), at(1, low.y)), pack(at(2, low.z), at(3, low.w)),
                             pack(at(4, high.x), at(5, high.y)), pack(at(6, high.z), at(7, high.w))};
        if (query + 8 * row < p.queries) *reinterpret_cast<uint4*>(out + 8 * row * p.out_stride + 32 * run) = eight;
      }
    }
  }
};

INLINE void score(Scores& scores, uint32 queries, uint32 keys) {
  first_scores(scores, slabs_at<QUERY_SLAB>(queries), slabs_at<KEY_SLAB>(keys));
#pragma unroll
  for (int i = 1; i < HEAD / 32; ++i)
    more_scores(scores, slabs_at<QUERY_SLAB>(queries) + i * QUERY_SLAB / 8, slabs_at<KEY_SLAB>(keys) + i * KEY_SLAB / 8);
  wgmma_commit();
}

INLINE void mix(Product& product, const Shares& shares, uint32 values) {
  first_values(product, shares[0], slabs_at<VALUE_SLAB>(values));
#pragma unroll
  for (int i = 1; i < BLOCK / 32; ++i) more_values(product, shares[i], slabs_at<VALUE_SLAB>(values) + i * VALUE_SLAB / 8);
  wgmma_commit();
}

// Gives the shares, and each row's maximum in steps. The directed roundings keep a byte from passing TOP, beyond which
// lies NaN.
INLINE void count_down(Shares& shares, float (&most)[2], const Scores& scores, const Rows& rows, float key_scale) {
  float scale[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    int even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < BLOCK / 2; i += 4) {
      int& highest = i / 4 % 2 ? even : odd;
      highest = max(max(highest, scores[i]), scores[i + 1]);
    }
    scale[row] = rows.scale[row] * key_scale;
    most[row] = __fmul_ru(float(max(even, odd)), scale[row]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) most[i % 2] = fmaxf(most[i % 2], __shfl_xor_sync(~0u, most[i % 2], 1 + i / 2));
#pragma unroll
  for (int i = 0; i < BLOCK / 8; ++i) {
    const float shift = __fsub_rd(TOP, most[i % 2]);
    const auto at = [&](int apart) { return fmaf(float(scores[i / 2 * 8 + i % 2 * 2 + apart]), scale[i % 2], shift); };
    shares[i / 4][i % 4] = pack_unsigned(at(0), at(1), at(4), at(5));
  }
}

INLINE void attend(const Params& p, char* memory, int warp, int lane) {
  const uint32 shared = __cvta_generic_to_shared(memory), base = __shfl_sync(~0u, (shared & 0x3ffff) / 16, 0);
  const int mine = TURN_BARRIER + warp / 4, other = TURN_BARRIER + (warp / 4 ^ 1);
  Ring<STAGES> ring;
  Rows rows;
  Sums sums;
  Shares shares = {};
  float most[2] = {}, value_scale = 0;
  uint32 scales = KEY_SCALES + lane % 4 * 4, releases = lane == 0;
  asm volatile("" : "+r"(scales), "+r"(releases));  // or they are worked out again in every turn

  const auto turn = [&](bool last) {
    Scores scores;
    Product product;
    const uint32 slot = RING + ring.slot * RECORD, empty = shared + EMPTY + 8 * ring.slot, keys = base + slot / 16;
    named_sync(mine, 256);
    wgmma_begin();
    mix(product, shares, keys + VALUES / 16);
    score(scores, base + warp / 4 * 64, keys);
    named_arrive(other, 256);
    sums.expect(most, value_scale);
    const float key_scale = *reinterpret_cast<const float*>(memory + slot + scales);
    value_scale = *reinterpret_cast<const float*>(memory + slot + VALUE_SCALE);
    ring.next();
    wgmma_wait<1>();
    pin(product);
    sums.add(product);
    pin(sums.mixed);
    // The loop in this wait keeps ptxas from moving the next one ahead of the work above.
    if (!last) barrier_wait(shared + FULL + 8 * ring.slot, ring.parity);
    wgmma_wait<0>();
    pin(scores);
    if (releases) barrier_arrive(empty);
    count_down(shares, most, scores, rows, key_scale);
  };

  sums.clear();
  if (warp >= 4) named_arrive(other, 256);
#pragma unroll 1
  for (int unit = blockIdx.x;; unit += gridDim.x) {
    if (unit < p.tiles) rows.round_queries(p, unit, memory, warp, lane);
    if (unit == blockIdx.x) barrier_wait(shared + FULL, 0);
    turn(unit >= p.tiles);
    if (unit != blockIdx.x) sums.store(p, Tile(p, unit - gridDim.x), warp, lane);
    if (unit >= p.tiles) break;
    sums.clear();
#pragma unroll 1
    for (int left = blocks_of(p) - 1; left; --left) turn(false);
  }
  if (warp < 4) named_sync(mine, 256);  // takes the turn that the other warpgroup's last product handed over
}

extern "C" __global__ void __launch_bounds__(384, 1) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x < STAGES) {
    barrier_init(shared + FULL + 8 * lane, 1);
    barrier_init(shared + EMPTY + 8 * lane, 8);
    publish_barriers();
  }
  __syncthreads();
  await_inputs();
  release_next_kernel();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) feed(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    attend(p, memory, warp - 4, lane);
  }
}
