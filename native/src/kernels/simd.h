// Vectors, and the size of the register tile. Only this file, words.h, bytes.h and amx.h know one instruction set from
// another.
#pragma once

#include <cstdint>
#include <utility>

#include "../kernel_set.h"

#if defined(__AVX2__) && defined(__F16C__) && !defined(__AVX512F__) && !defined(IMPASTO_AVX512_GEOMETRY)
#define IMPASTO_AVX2
#endif

#if defined(IMPASTO_AVX2) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(IMPASTO_NEON)
#include <arm_neon.h>
#endif

#define IMPASTO_INLINE inline __attribute__((always_inline))
#define IMPASTO_NOINLINE __attribute__((noinline))
#define IMPASTO_UNROLL _Pragma("GCC unroll 16")

namespace impasto {
namespace {

// A tile of the product is kTileRows by kPanelVectors vectors. Its sums, one row of the panel and one broadcast have
// to fit the registers, and there have to be 8 sums or more to cover the latency of two FMA units.
#if defined(IMPASTO_AMX)
constexpr Index kLanes = 16, kFloatRows = 32, kPanelVectors = 2;  // 2 x 2 of AMX's registers: see amx.h
#elif defined(__AVX512F__) || defined(IMPASTO_AVX512_GEOMETRY)
constexpr Index kLanes = 16, kFloatRows = 12, kPanelVectors = 2;  // 27 of 32 registers
#elif defined(IMPASTO_AVX2)
constexpr Index kLanes = 8, kFloatRows = 6, kPanelVectors = 2;  // 15 of 16
#elif defined(IMPASTO_NEON)
constexpr Index kLanes = 4, kFloatRows = 6, kPanelVectors = 4;  // 29 of 32
#else
constexpr Index kLanes = 4, kFloatRows = 6, kPanelVectors = 2;  // 15 of 16, and one for the product without FMA
#endif
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kLineBytes = 64;

// A tile's rows, and with AMX its depth, cost as much as the next multiple of kGrain. Products of bytes need more
// registers beside their sums, and so have fewer rows.
#if defined(IMPASTO_AMX)
constexpr Index kTileRows = kFloatRows, kGrain = 16;
#elif defined(IMPASTO_BYTES)
constexpr Index kTileRows = kFloatRows * 2 / 3, kGrain = kTileRows;
#else
constexpr Index kTileRows = kFloatRows, kGrain = 1;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
IMPASTO_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

// Like `min`, returns `a` if either is NaN.
template <class T>
IMPASTO_INLINE constexpr T max(T a, T b) {
  return b > a ? b : a;
}

// With a constant operand, GCC would make a comparison and a blend of these.
#if defined(__AVX512F__)
IMPASTO_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, b, a); }
IMPASTO_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, b, a); }
#elif defined(IMPASTO_AVX2)
IMPASTO_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(b, a); }
IMPASTO_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(b, a); }
#endif

IMPASTO_INLINE Vec splat(float x) { return x - Vec{}; }

IMPASTO_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// Unlike memcpy, these tell the compiler that a store changes only floats, so it keeps pointers and sizes in registers.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
IMPASTO_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
IMPASTO_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

// For the end of a row: fewer bytes than a vector has. The missing ones are zero.
#ifdef __AVX512F__
IMPASTO_INLINE Vec load_bytes(const void* from, Index bytes) {
  return Vec(_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from));
}
IMPASTO_INLINE void store_bytes(void* to, Vec x, Index bytes) {
  _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(x));
}
#else
IMPASTO_NOINLINE Vec load_bytes(const void* from, Index bytes) {
  Vec x{};
  __builtin_memcpy(&x, from, std::size_t(bytes));
  return x;
}
IMPASTO_NOINLINE void store_bytes(void* to, Vec x, Index bytes) { __builtin_memcpy(to, &x, std::size_t(bytes)); }
#endif

// Reads at most `count` floats.
IMPASTO_INLINE Vec load(const float* from, Index count) {
  return count >= kLanes ? load(from) : load_bytes(from, 4 * count);
}

using Int8s = std::int8_t __attribute__((vector_size(kLanes)));

IMPASTO_INLINE Ints load_int8(const void* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(from))));
#elif defined(IMPASTO_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  // Each lane takes the whole word and shifts its own byte out. Compilers would convert the bytes one by one.
  Bits words, shifts;
  IMPASTO_UNROLL
  for (Index lane = 0; lane < kLanes; ++lane) {
    std::uint32_t word;
    __builtin_memcpy(&word, static_cast<const char*>(from) + lane / 4 * 4, sizeof word);
    words[lane] = word;
    shifts[lane] = std::uint32_t(24 - lane % 4 * 8);
  }
  return Ints(words << shifts) >> 24;
#endif
}

// The lowest byte of each lane.
IMPASTO_INLINE void store_int8(void* to, Ints x) {
  const Int8s bytes = __builtin_convertvector(__builtin_convertvector(x, HalfBits), Int8s);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

// On x86, GCC would widen each half of the vector by itself.
IMPASTO_INLINE Bits zero_extended(HalfBits halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(IMPASTO_AVX2)
  return Bits(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

IMPASTO_INLINE Vec from_bf16(HalfBits halves) { return Vec(zero_extended(halves) << 16); }

// Like `to_f16`, rounds to the nearest, and ties to even.
IMPASTO_INLINE HalfBits to_bf16(Vec x) {
#ifdef __AVX512BF16__
  return HalfBits(_mm512_cvtneps_pbh(x));  // it makes subnormals zero, as the products beside it do
#else
  const Bits rounded = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
  return __builtin_convertvector(rounded | (Bits(x != x) & 0x7fc0), HalfBits);  // the carry can ruin a NaN
#endif
}

IMPASTO_INLINE Vec from_f16(HalfBits halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));  // GCC 12 warns about the unmasked form
#elif defined(IMPASTO_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(IMPASTO_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  // Move the exponent from bias 15 to 127. A subnormal is given a leading one, which is then subtracted as a float.
  const Bits half = __builtin_convertvector(halves, Bits), exponent = half & 0x7c00;
  const Bits normal = ((half & 0x7fff) << 13) + (112u << 23);
  const Bits subnormal = Bits(Vec(normal + (1u << 23)) - 0x1p-14f);
  const Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + (112u << 23) : normal;
  return Vec(magnitude | (half & 0x8000) << 16);
#endif
}

IMPASTO_INLINE HalfBits to_f16(Vec x) {
#if defined(__AVX512F__)
  return HalfBits(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(IMPASTO_AVX2)
  return HalfBits(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(IMPASTO_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  // Adding 1/2 leaves a float whose last bit is worth 2^-24, as a subnormal's is.
  const Bits size = Bits(x) & 0x7fffffff, subnormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits special = 0x7c00 | (Bits(x != x) & 0x200);
  const Bits magnitude = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  return __builtin_convertvector(magnitude | (Bits(x) >> 16 & 0x8000), HalfBits);
#endif
}

#ifdef __clang__
#define IMPASTO_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define IMPASTO_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Bits{__VA_ARGS__})
#endif

// Swaps the blocks beside the diagonal in each square of 2 x 2 blocks.
template <Index Block, Index... Lane>
IMPASTO_INLINE void swap_blocks(Vec& upper, Vec& lower, std::integer_sequence<Index, Lane...>) {
  const Vec first = IMPASTO_SHUFFLE(upper, lower, (Lane & Block ? Lane - Block + kLanes : Lane)...);
  lower = IMPASTO_SHUFFLE(upper, lower, (Lane & Block ? Lane + kLanes : Lane + Block)...);
  upper = first;
}

template <Index Block = kLanes / 2>
IMPASTO_INLINE void transpose(Vec (&rows)[kLanes]) {
  IMPASTO_UNROLL
  for (Index row = 0; row < kLanes; ++row) {
    if (!(row & Block)) swap_blocks<Block>(rows[row], rows[row | Block], std::make_integer_sequence<Index, kLanes>{});
  }
  if constexpr (Block > 1) transpose<Block / 2>(rows);
}

IMPASTO_INLINE float sum_lanes(Vec x) {
  float lanes[kLanes];
  store(lanes, x);
  IMPASTO_UNROLL
  for (Index half = kLanes / 2; half > 0; half /= 2) {
    IMPASTO_UNROLL
    for (Index lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// Takes any offset: a prefetch past the end of an array is harmless, but pointer arithmetic there is not allowed.
IMPASTO_INLINE void prefetch(const void* base, Index bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + std::uintptr_t(bytes)));
  __asm__ volatile("");  // or GCC deletes loops and functions that do nothing but prefetch
}

}  // namespace
}  // namespace impasto
