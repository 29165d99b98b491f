// Attention for heads of 40 in float16, where the softmax is the limit: out = softmax(q k^T * scale) v.
//
// The blocks, the ring and the tensor maps are those of attention.cu. The tensor cores multiply 48 columns as fast as 40,
// so the spare ones do part of the softmax. The queries are scaled once, which rounds them a second time, and carry what
// is to be subtracted in two spare columns, against constants in the keys'. So a score comes out ready for its
// exponential. A spare column of ones in the values gives the sum of the shares.
//
// The special-function units would then be the limit, so a quarter of the exponentials are a polynomial in float16.
//
// A row's first maximum serves for as long as no share overflows. A warpgroup that sees one does that block again.
//
// attention.py puts before this: HEAD, BN, GROUPS, STAGES and BF16; ptx.cuh; the wgmma functions; schedule.cuh; softmax.cuh.

constexpr int RING = Q_RUN, SLOT_BYTES = 2 * KEY_RUN;  // a slot has keys, then values
constexpr int FULL = RING + STAGES * SLOT_BYTES, EMPTY = FULL + 8 * STAGES;
constexpr int GROUP_BARRIER = 1;
constexpr int LAG = 2;     // a slot is refilled so many blocks late, when the other warpgroups have most likely left it
constexpr float LIFT = 6;  // the maximum's share is 2 to this power, since the polynomial makes no subnormal numbers

using Queries = uint32[3][4];
using Summed = float[HEAD / 2 + 4];

struct Task {
  int query, head, image;

  INLINE explicit Task(const Params& p) {
    const uint32 across = (p.queries + 64 * GROUPS - 1) / (64 * GROUPS);
    query = blockIdx.x % across * GROUPS * 64, head = blockIdx.x / across % p.heads, image = blockIdx.x / across / p.heads;
  }

  INLINE void fetch(const Params& p, uint32 shared, int block, int place) const {
    const uint32 slot = shared + RING + place * SLOT_BYTES, full = shared + FULL + place * 8;
    barrier_expect(full, SLOT_BYTES + (block ? 0 : RING));
    if (!block) copy_box(shared, p.q, full, 0, head, query, image);
    copy_box(slot, p.k, full, head * HEAD, 0, block * BN, image);
    copy_box(slot + KEY_RUN, p.v, full, head * HEAD, 0, block * BN, image);
  }
};

// Writes 256 and 1 behind a key, and ones behind a value. Every warpgroup does so for itself, so none waits for another.
INLINE void fill_spare_columns(uint32 shared, const Ring<STAGES>& ring, uint32 spare) {
  barrier_wait(shared + FULL + 8 * ring.slot, ring.parity);
  const uint32 at = spare + ring.slot * SLOT_BYTES;
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(0x3c005c00) : "memory");
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(at + KEY_RUN), "r"(0x3c003c00) : "memory");
  publish_to_async();
}

INLINE void load_queries(Queries& q, float scale, uint32 shared, int warp, int lane) {
  const int row = 16 * warp + lane % 16;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    load_fragments(shared + row * 128 + (((2 * i + lane / 16) ^ row) & 7) * 16, q[i]);
#pragma unroll
    for (uint32& pair : q[i]) pair = pack(unpack(pair).x * scale, unpack(pair).y * scale);
  }
}

// Raises what a row subtracts, which is `most`, to suit these scores.
INLINE void raise(Scores<BN>& scores, Summed& summed, Queries& q, float& most, int row, bool first, int lane) {
  float higher = fmaxf(scores[2 * row], scores[2 * row + 1]);
#pragma unroll
  for (int i = 4 + 2 * row; i < BN / 2; i += 4) higher = fmaxf(higher, fmaxf(scores[i], scores[i + 1]));
  higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
  higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 2));
  const float rise = first ? higher - LIFT : fmaxf(higher - LIFT, 0), decay = first ? 0 : fast_exp2(-rise);
#pragma unroll
  for (int i = 0; i < HEAD / 4 + 2; ++i) summed[i / 2 * 4 + 2 * row + i % 2] *= decay;
#pragma unroll
  for (int i = 0; i < BN / 4; ++i) scores[i / 2 * 4 + 2 * row + i % 2] -= rise;
  most += rise;
  const float coarse = unpack(pack(most / -256, 0)).x;
  q[2][2 + row] = lane % 4 ? 0 : pack(coarse, -most - 256 * coarse);
}

INLINE uint32 fma_pairs(uint32 a, uint32 b, uint32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE uint32 max_pairs(uint32 a, uint32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE uint32 with_fractions(uint32 pair, uint32 fractions) {
  asm("lop3.b32 %0, 0x03ff03ff, %1, %0, 0xca;" : "+r"(pair) : "r"(fractions));
  return pair;
}

// The power plus float16's bias as an integer with 18 bits of fraction, or zero: the bits of a subnormal float32.
INLINE uint32 fixed_point(float power) {
  constexpr float UNIT = 0x1p-131f, BIAS = 15 + 0x1p-11f;  // with half of the last place that is kept
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(power) : "f"(UNIT), "f"(BIAS * UNIT));
  return __float_as_uint(power);
}

// Two powers in fixed point have the right exponents as float16, and a cubic in 1 to 2 mends their fractions. Its
// coefficients were searched for the least error after float16's own rounding: 2.5e-4, and 6.5e-4 at most.
INLINE uint32 polynomial_exp2(uint32 even, uint32 odd) {
  const uint32 powers = __byte_perm(even, odd, 0x6521), m = with_fractions(0x3c003c00, powers);
  return with_fractions(powers, fma_pairs(fma_pairs(fma_pairs(m, 0x2cf62cf6, 0x9e349e34), m, 0x379b379b), m, 0x37403740));
}

// Gives whether any share overflows.
INLINE bool exponentiate(Shares<BN>& shares, const Scores<BN>& scores) {
  uint32 highest_power = 0, highest_pair = 0;
#pragma unroll
  for (int i = 0; i < BN / 4; ++i) {
    uint32& share = shares[i / 4][i % 4];
    if (i / 2 % 4 == 3) {
      const uint32 even = fixed_point(scores[2 * i]), odd = fixed_point(scores[2 * i + 1]);
      share = polynomial_exp2(even, odd), highest_power = max(max(highest_power, even), odd);
    } else {
      share = pack(fast_exp2(scores[2 * i]), fast_exp2(scores[2 * i + 1])), highest_pair = max_pairs(highest_pair, share);
    }
  }
  return highest_power >= 0x7c0000 || (highest_pair + 0x04000400) & 0x80008000;
}

INLINE void attend(const Params& p, const Task& task, uint32 shared, int warp, int lane, Summed& summed) {
  const int blocks = (p.keys + BN - 1) / BN, barrier = GROUP_BARRIER + warp / 4;
  Ring<STAGES> ring;
  Queries q;
  uint32 spare = shared + RING + threadIdx.x % 128 * 128 + (HEAD / 8 ^ lane % 8) * 16;
  asm volatile("" : "+r"(spare));  // or it is worked out again for every block
  fill_spare_columns(shared, ring, spare);
  load_queries(q, p.scale, shared, warp, lane);
  named_sync(barrier, 128);
  float most[2] = {};
  bool raises = true;
  int block = 0;
#pragma unroll 1
  do {
    const uint32 keys = shared + RING + ring.slot * SLOT_BYTES;
    Scores<BN> scores;
    Shares<BN> shares;
    wgmma_begin();
    first_scores(scores, q[0], operand_at(keys));
    more_scores(scores, q[1], operand_at(keys) + 2), more_scores(scores, q[2], operand_at(keys) + 4);
    wgmma_commit();
    Ring<STAGES> next = ring;
    next.next();
    if (block + 1 < blocks) fill_spare_columns(shared, next, spare);
    wgmma_wait<0>();
    pin(scores);
    mask(scores, p.keys - block * BN, lane);
    if (raises) raise(scores, summed, q, most[0], 0, !block, lane), raise(scores, summed, q, most[1], 1, !block, lane);
    const bool overflows = exponentiate(shares, scores);
    if ((raises = named_any(barrier, 128, !raises && overflows))) continue;
    issue_mix(summed, shares, keys + KEY_RUN);
    if (warp == 0 && block >= LAG && block - LAG + STAGES < blocks) {
      const int place = ring.slot < LAG ? ring.slot + STAGES - LAG : ring.slot - LAG;
      barrier_wait(shared + EMPTY + place * 8, ring.parity ^ (ring.slot < LAG));
      if (elected()) task.fetch(p, shared, block - LAG + STAGES, place);
    }
    __syncwarp();
    wgmma_wait<0>();
    pin(summed);
    if (lane == 0) barrier_arrive(shared + EMPTY + ring.slot * 8);
    __syncwarp();
    ring = next, ++block;
  } while (block < blocks);
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS, 1) attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Task task(p);
  const int groups = min(GROUPS, (p.queries - task.query + 63) / 64);
  if (warp == 2 && elected()) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v), prefetch_map(p.out);
  open_ring<STAGES>(shared + FULL, shared + EMPTY, groups, warp);
  if (warp / 4 >= groups || task.query >= p.queries) return;
  if (warp == 0 && elected())
    for (int block = 0; block < STAGES && block * BN < p.keys; ++block) task.fetch(p, shared, block, block);
  __syncwarp();

  Summed summed = {};
  attend(p, task, shared, warp, lane, summed);
  Mixed out;
  Softmax softmax;
#pragma unroll
  for (int i = 0; i < HEAD / 2; ++i) out[i] = summed[i];
  softmax.total[0] = lane % 4 ? 0 : summed[HEAD / 2], softmax.total[1] = lane % 4 ? 0 : summed[HEAD / 2 + 2];
  softmax.store(out, p, shared + warp * 2048, 0, task.head, task.query + 16 * warp, task.image, lane);
}
