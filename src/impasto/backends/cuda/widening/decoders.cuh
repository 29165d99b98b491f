// One decoder for each kind of codes. Each gives the 8 values that start at element `at` of the block `b`, exactly.
//
// The includer defines BLOCK_BYTES, and for the types that have one GRID: each entry's values as unsigned bytes.
// Eight codes are worked on together, as the bytes of one 64-bit number.

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint64 = unsigned long long;
using Block = const uint8*;

#define INLINE __device__ inline

constexpr uint64 ONES = 0x0101010101010101;

template <typename T>
INLINE T read(Block from) {
  return *reinterpret_cast<const T*>(from);
}

INLINE float half(Block from) { return from_half(read<uint16>(from)); }

// Blocks lie end to end, so a load is only as wide as their size allows.
template <typename T, int BYTES>
INLINE uint64 gathered(Block from) {
  uint64 bytes = 0;
#pragma unroll
  for (int at = 0; at < BYTES; at += sizeof(T)) bytes |= uint64(read<T>(from + at)) << 8 * at;
  return bytes;
}

INLINE uint32 four(Block from) { return BLOCK_BYTES % 4 ? gathered<uint16, 4>(from) : read<uint32>(from); }

INLINE uint64 eight(Block from) {
  if (BLOCK_BYTES % 8 == 0) return read<uint64>(from);
  if (BLOCK_BYTES % 4 == 0) return gathered<uint32, 8>(from);
  return BLOCK_BYTES % 2 ? gathered<uint8, 8>(from) : gathered<uint16, 8>(from);
}

// Field number `index`, of `width` bits, from each of eight bytes.
INLINE uint64 fields(Block from, uint32 index, uint32 width) {
  return eight(from) >> index * width & ONES * ((1 << width) - 1);
}

INLINE uint64 nibbles_of_32(Block from, uint32 at) { return fields(from + at % 16, at / 16, 4); }
INLINE uint64 pairs_of_256(Block from, uint32 at) { return fields(from + at / 128 * 32 + at % 32, at / 32 % 4, 2); }

// A byte for each bit.
INLINE uint64 spread(uint32 bits) {
  return (uint64((bits >> 4) * 0x204081) << 32 | (bits & 15) * 0x204081) & ONES;
}

// scale * (byte - zero) + offset. A byte under the exponent of 2^23 is a float, which spares a slow conversion.
INLINE Values affine(uint64 bytes, float zero, float scale, float offset = -0.0f) {
  Values values;
  EACH_LANE {
    const float code = __uint_as_float(__byte_perm(uint32(bytes >> lane / 4 * 32), 0x4b000000, 0x7440 + lane % 4));
    values.at[lane] = scale * (code - (8388608.0f + zero)) + offset;
  }
  return values;
}

INLINE Values signed_bytes(uint64 bytes, float scale) { return affine(bytes ^ ONES << 7, 128, scale); }

// The entries of a table of 16 signed bytes, for eight nibbles in a row.
INLINE Values looked_up(uint32 nibbles, uint64 low, uint64 high, float scale) {
  uint64 bytes = 0;
#pragma unroll
  for (int part = 0; part < 2; ++part, nibbles >>= 16) {
    const uint32 first = __byte_perm(uint32(low), uint32(low >> 32), nibbles & 0x7777);
    const uint32 second = __byte_perm(uint32(high), uint32(high >> 32), nibbles & 0x7777);
    bytes |= uint64(__byte_perm(first, second, 0x3210 | (nibbles & 0x8888) >> 1)) << 32 * part;
  }
  return signed_bytes(bytes, scale);
}

INLINE uint32 in_a_row(uint64 nibbles) {
  nibbles |= nibbles >> 4;
  return __byte_perm(uint32(nibbles), uint32(nibbles >> 32), 0x6420);
}

// Twice 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives.
INLINE Values e2m1(uint32 nibbles, float scale) {
  return looked_up(nibbles, 0x0c08060403020100, 0xf4f8fafcfdfeff00, 0.5f * scale);
}

// The bits move to a float's places, and the product makes up for its other bias.
INLINE float finite_e4m3(uint32 code) { return __uint_as_float(int(code << 24) >> 4 & 0x87f00000) * 0x1p120f; }
INLINE float e4m3(uint32 code) { return (code & 127) == 127 ? __uint_as_float(0x7fc00000) : finite_e4m3(code); }

// The codes whose rows have a scale, which is left out here. `group` is NVFP4's scale for 16 inputs.

INLINE Values int8(Block b, uint32) { return signed_bytes(eight(b), 1); }

INLINE Values fp8(Block b, uint32) {
  const uint64 bytes = eight(b);
  Values values;
  EACH_LANE values.at[lane] = e4m3(bytes >> 8 * lane);
  return values;
}

INLINE Values e5m2(Block b, uint32) {
  const uint64 bytes = eight(b);
  Values values;
  EACH_LANE values.at[lane] = from_half(uint16(bytes >> 8 * lane << 8));
  return values;
}

INLINE Values nvfp4(Block b, uint32 group) { return e2m1(four(b), e4m3(group)); }

INLINE Values nvfp4_high(Block b, uint32 group) {
  return e2m1((four(b) & 0x0f0f0f0f) << 4 | (four(b) >> 4 & 0x0f0f0f0f), e4m3(group));
}

// GGUF's blocks of 32 and 64.

INLINE Values q8_0(Block b, uint32 at) { return signed_bytes(eight(b + 2 + at), half(b)); }
INLINE Values q4_0(Block b, uint32 at) { return affine(nibbles_of_32(b + 2, at), 8, half(b)); }
INLINE Values q4_1(Block b, uint32 at) { return affine(nibbles_of_32(b + 4, at), 0, half(b), half(b + 2)); }

INLINE Values q5_0(Block b, uint32 at) {
  return affine(nibbles_of_32(b + 6, at) | spread(b[2 + at / 8]) << 4, 16, half(b));
}

INLINE Values q5_1(Block b, uint32 at) {
  return affine(nibbles_of_32(b + 8, at) | spread(b[4 + at / 8]) << 4, 0, half(b), half(b + 2));
}

INLINE Values mxfp4(Block b, uint32 at) {
  return e2m1(in_a_row(nibbles_of_32(b + 1, at)), __uint_as_float(b[0] ? uint32(b[0]) << 23 : 0x400000));
}

INLINE Values gguf_nvfp4(Block b, uint32 at) {
  const uint32 group = b[at / 16];
  return e2m1(in_a_row(fields(b + 4 + at / 16 * 8, at / 8 % 2, 4)), group == 127 ? 0 : finite_e4m3(group & 127));
}

// K-quants: 256 elements, whose runs of 16 or 32 have small scales of their own.

INLINE Values q2_k(Block b, uint32 at) {
  const uint32 both = b[at / 16];
  return affine(pairs_of_256(b + 16, at), 0, half(b + 80) * (both & 15), -half(b + 82) * (both >> 4));
}

INLINE Values q3_k(Block b, uint32 at) {
  const uint32 run = at / 16;
  const int scale = (b[96 + run % 8] >> run / 8 * 4 & 15) | (b[104 + run % 4] >> run / 4 * 2 & 3) << 4;
  return affine(pairs_of_256(b + 32, at) | fields(b + at % 32, at / 32, 1) << 2, 4, half(b + 108) * (scale - 32));
}

// The first four runs have their 6-bit scale and minimum whole, and the others' lie in what is left.
INLINE Values with_minimum(Block b, uint32 at, Block nibbles, uint64 fifth_bits) {
  const uint32 run = at / 32, shift = run % 4 * 8;
  const uint32 first = four(b + 4) >> shift, second = four(b + 8) >> shift, third = four(b + 12) >> shift;
  const uint32 scale = run < 4 ? first & 63 : (third & 15) | (first >> 2 & 48);
  const uint32 minimum = run < 4 ? second & 63 : (third >> 4 & 15) | (second >> 2 & 48);
  const uint64 codes = fields(nibbles + at / 64 * 32 + at % 32, run % 2, 4) | fifth_bits << 4;
  return affine(codes, 0, half(b) * scale, -half(b + 2) * minimum);
}

INLINE Values q4_k(Block b, uint32 at) { return with_minimum(b, at, b + 16, 0); }
INLINE Values q5_k(Block b, uint32 at) { return with_minimum(b, at, b + 48, fields(b + 16 + at % 32, at / 32, 1)); }

INLINE Values q6_k(Block b, uint32 at) {
  const uint64 codes = fields(b + at / 128 * 64 + at % 64, at / 64 % 2, 4) | pairs_of_256(b + 128, at) << 4;
  return affine(codes, 32, half(b + 208) * read<signed char>(b + 192 + at / 16));
}

// Ternary weights.

INLINE Values tq2_0(Block b, uint32 at) { return affine(pairs_of_256(b, at), 1, half(b + 64)); }

// A byte is a fraction in base 3. Bytes serve 32 elements at a time, then 16, and then 4.
INLINE Values tq1_0(Block b, uint32 at) {
  Values values;
  EACH_LANE {
    const uint32 byte = at < 160 ? at % 32 + lane : at < 240 ? 32 + at % 16 + lane : 48 + lane % 4;
    const uint32 digit = at < 160 ? at / 32 : at < 240 ? at / 16 - 10 : (at + lane) / 4 - 60;
    const uint32 rest = uint8(b[byte] * uint32(0x511b090301 >> 8 * digit));
    values.at[lane] = half(b + 52) * (int(rest * 3 >> 8) - 1);
  }
  return values;
}

// I-quants: codes are places in a table.

INLINE Values uneven_nibbles(Block from, uint32 at, float scale) {
  return looked_up(in_a_row(nibbles_of_32(from, at)), 0xf6eaddcfbfad9881, 0x7159453526190d01, scale);
}

INLINE Values iq4_nl(Block b, uint32 at) { return uneven_nibbles(b + 2, at, half(b)); }

INLINE Values iq4_xs(Block b, uint32 at) {
  const uint32 run = at / 32;
  const int scale = (b[4 + run / 2] >> run % 2 * 4 & 15) | (read<uint16>(b + 2) >> 2 * run & 3) << 4;
  return uneven_nibbles(b + 8 + 16 * run, at % 32, half(b) * (scale - 32));
}

INLINE Values with_signs(uint64 sizes, uint32 signs, float scale) {
  Values values = affine(sizes, 0, scale);
  EACH_LANE values.at[lane] = signs >> lane & 1 ? -values.at[lane] : values.at[lane];
  return values;
}

// The eighth sign makes the count of minus signs even.
INLINE uint32 even_signs(uint32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

INLINE float odd(uint32 nibble) { return 2 * (nibble & 15) + 1; }

INLINE Values iq2_xxs(Block b, uint32 at) {
  const Block run = b + 2 + at / 32 * 8;
  const uint32 entry = at / 8 % 4, rest = four(run + 4);
  return with_signs(GRID[run[entry]], even_signs(rest >> 7 * entry), half(b) * odd(rest >> 28) / 8);
}

INLINE Values iq2_xs(Block b, uint32 at) {
  const uint32 code = read<uint16>(b + 2 + at / 4);
  return with_signs(GRID[code & 511], even_signs(code >> 9), half(b) * odd(b[66 + at / 32] >> at / 16 % 2 * 4) / 8);
}

INLINE Values iq2_s(Block b, uint32 at) {
  const uint32 code = b[2 + at / 8] | (b[66 + at / 32] >> at / 8 % 4 * 2 & 3) << 8;
  return with_signs(GRID[code], b[34 + at / 8], half(b) * odd(b[74 + at / 32] >> at / 16 % 2 * 4) / 8);
}

INLINE Values iq3_xxs(Block b, uint32 at) {
  const uint32 rest = four(b + 66 + at / 32 * 4);
  const uint64 sizes = GRID[b[2 + at / 4]] | GRID[b[3 + at / 4]] << 32;
  return with_signs(sizes, even_signs(rest >> at / 8 % 4 * 7), half(b) * odd(rest >> 28) / 4);
}

INLINE Values iq3_s(Block b, uint32 at) {
  const uint32 high = b[66 + at / 32] >> at / 8 % 4 * 2;
  const uint64 sizes = GRID[b[2 + at / 4] | (high & 1) << 8] | GRID[b[3 + at / 4] | (high & 2) << 7] << 32;
  return with_signs(sizes, b[74 + at / 8], half(b) * odd(b[106 + at / 64] >> at / 32 % 2 * 4));
}

// The table holds -1, 0 and 1 as 0, 1 and 2, and an eighth is added or taken off.
INLINE Values shifted(uint32 code, bool down, float scale) {
  return affine(GRID[code], 1, scale, (down ? -0.125f : 0.125f) * scale);
}

INLINE Values iq1_s(Block b, uint32 at) {
  const uint32 rest = read<uint16>(b + 34 + at / 32 * 2);
  return shifted(b[2 + at / 8] | (rest >> at / 8 % 4 * 3 & 7) << 8, rest >> 15, half(b) * odd(rest >> 12 & 7));
}

// The block's scale is spread over the top nibbles of the four words that hold the runs' scales.
INLINE Values iq1_m(Block b, uint32 at) {
  const uint64 words = eight(b + 48);
  const uint16 whole = (words >> 12 & 0xf) | (words >> 24 & 0xf0) | (words >> 36 & 0xf00) | (words >> 48 & 0xf000);
  const uint32 high = b[32 + at / 16] >> at / 8 % 2 * 4, scale = words >> (at / 64 * 16 + at / 16 % 4 * 3) & 7;
  return shifted(b[at / 8] | (high & 7) << 8, high & 8, from_half(whole) * odd(scale));
}
