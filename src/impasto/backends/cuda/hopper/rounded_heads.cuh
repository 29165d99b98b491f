// What the two kernels of 8-bit attention share: their parameters, the layout of rounded keys and values, and the
// rotation that queries and keys get before they are rounded to int8.

struct alignas(64) Params {  // mirrored in eight_bit_attention.py
  const uint16 *q, *k, *v;
  uint16* out;
  char* records;  // [images, key heads, blocks]
  float* means;   // [images, key heads, HEAD]: what was taken off the values
  int q_stride, k_stride, v_stride, out_stride;
  int queries, keys;
  float scale;  // with log2(e)
  Schedule schedule;
};

// A record holds a block of keys in two parts, its scales and its values, as wgmma reads them from shared memory
// without a swizzle: in slabs that hold 16 bytes of every row. A key is a row, and so is one channel of all the values.
// Eight more rows of values are ones, so that their product sums the shares.
constexpr int HEAD = 128, PART = 128, BLOCK = 2 * PART, VALUE_ROWS = HEAD + 8;
constexpr int KEY_SLAB = 16 * PART, VALUE_SLAB = 16 * VALUE_ROWS, PART_BYTES = 8 * KEY_SLAB;
constexpr int SCALES = 2 * PART_BYTES, VALUES = SCALES + 128, RECORD = VALUES + BLOCK / 16 * VALUE_SLAB;
constexpr float LEAST_SCALED = 1e-30f;

// A record has four of these, for the four lanes that share a row of scores.
struct alignas(16) Scales {
  float keys[2];  // for each part
  float values;   // for the lane's channels
  float longest;  // the largest square of a key's length in one of the parts
};

// Rows of values are so ordered that a lane's part of a result is four runs of 8 channels. This is the first of a run.
INLINE int result_channel(int run, int lane) { return lane / 2 % 2 * 64 + 16 * run + lane % 2 * 8; }

// Four lanes share two tokens, 8 apart. Each has every fourth run of 8 channels.
using Tokens = uint4[2][4];
using Rotated = float[2][32];

INLINE void load_tokens(Tokens& tokens, const uint16* head, int stride, int first, int count, int lane) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint16* token = head + int64(min(first + lane / 4 + 8 * row, count - 1)) * stride;
#pragma unroll
    for (int run = 0; run < 4; ++run) tokens[row][run] = __ldca(reinterpret_cast<const uint4*>(token) + 4 * run + lane % 4);
  }
}

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif
constexpr uint32 ONES = BF16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;

INLINE uint32 subtract_pairs(uint32 a, uint32 b) {
  asm("sub." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// 16 x 16 times 16 x 8, of which a thread gets two columns in each of its rows.
INLINE void multiply(float* upper, float* lower, uint2 above, uint2 below, uint32 b0, uint32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%10, %10, %10, %10};"
      : "=f"(upper[0]), "=f"(upper[1]), "=f"(lower[0]), "=f"(lower[1])
      : "r"(above.x), "r"(below.x), "r"(above.y), "r"(below.y), "r"(b0), "r"(b1), "f"(0.0f));
}

// Multiplies by a Hadamard matrix whose rows have arbitrary signs. That spreads a channel of outliers over all the
// others, and changes the product of a query and a key only by the factor HEAD. The tensor cores do the part of size 16,
// which crosses lanes.
INLINE void rotate(Rotated& out, const Tokens& tokens, int lane) {
  const uint32 pair = ONES ^ (__popc(lane % 4 & lane / 8) & 1 ? SIGNS : 0) ^ (lane / 4 % 2 << 31);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32 arbitrary = 0x9e3779b9u * (i + 1) * (i + 3) << 2 * (lane % 4);
    const uint32 b0 = pair ^ (arbitrary & SIGNS), b1 = pair ^ (arbitrary << 1 & SIGNS);
    const uint4 a = tokens[0][i / 2], b = tokens[1][i / 2];
    const uint2 above = i % 2 ? uint2{a.z, a.w} : uint2{a.x, a.y}, below = i % 2 ? uint2{b.z, b.w} : uint2{b.x, b.y};
    multiply(out[0] + 4 * i, out[1] + 4 * i, above, below, b0, b1);
    multiply(out[0] + 4 * i + 2, out[1] + 4 * i + 2, above, below, b0, b1 ^ SIGNS);
  }
#pragma unroll
  for (int apart = 4; apart < 32; apart *= 2) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i & apart) continue;
      float &a = out[i / 32][i % 32], &b = out[i / 32][i % 32 + apart];
      const float sum = a + b;
      b = a - b, a = sum;
    }
  }
}

// Over the lanes that differ only in their lowest BITS bits.
template <int BITS>
INLINE float lanes_max(float value) {
#pragma unroll
  for (int bit = 0; bit < BITS; ++bit) value = fmaxf(value, __shfl_xor_sync(~0u, value, 1 << bit));
  return value;
}

template <int N>
INLINE float largest_magnitude(const float (&values)[N]) {
  float even = LEAST_SCALED, odd = 0;
#pragma unroll
  for (int i = 0; i < N; i += 2) even = fmaxf(even, fabsf(values[i])), odd = fmaxf(odd, fabsf(values[i + 1]));
  return fmaxf(even, odd);
}

// The largest square of the length of the warp's tokens.
INLINE float longest(const Rotated& tokens) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 64; ++i) squares[i % 2] = fmaf(tokens[i % 2][i / 2], tokens[i % 2][i / 2], squares[i % 2]);
#pragma unroll
  for (int i = 0; i < 4; ++i) squares[i % 2] += __shfl_xor_sync(~0u, squares[i % 2], 1 + i / 2);
  return __int_as_float(__reduce_max_sync(~0u, __float_as_int(fmaxf(squares[0], squares[1]))));
}

// Rounds to the nearest. ptxas makes two instructions of it all.
INLINE uint32 pack_int8(float a, float b, float c, float d) {
  uint32 four;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      "cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, high;}"
      : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// A thread's four bytes of one slab.
INLINE uint32 round_to_int8(const float (&row)[32], int slab, float factor) {
  const float* four = row + 4 * slab;
  return pack_int8(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
}
