// Vectors, and the size of the register tile. This is the only file that knows one instruction set from another.
#pragma once

#include <cstdint>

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
#if defined(__AVX512F__) || defined(IMPASTO_AVX512_GEOMETRY)
constexpr Index kLanes = 16, kTileRows = 12, kPanelVectors = 2;  // 27 of 32 registers
#elif defined(IMPASTO_AVX2)
constexpr Index kLanes = 8, kTileRows = 6, kPanelVectors = 2;  // 15 of 16
#elif defined(IMPASTO_NEON)
constexpr Index kLanes = 4, kTileRows = 6, kPanelVectors = 4;  // 29 of 32
#else
constexpr Index kLanes = 4, kTileRows = 6, kPanelVectors = 2;  // 15 of 16, and one for the product without FMA
#endif
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kLineBytes = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * kLanes)));

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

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
#ifdef IMPASTO_AVX2
IMPASTO_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(b, a); }
IMPASTO_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(b, a); }
#endif

IMPASTO_INLINE Vec splat(float x) { return x - Vec{}; }

// Unlike memcpy, these tell the compiler that a store changes only floats, so it keeps pointers and sizes in registers.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
IMPASTO_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
IMPASTO_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

IMPASTO_NOINLINE Vec load_few(const float* from, Index count) {
  Vec x{};
  for (Index lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

IMPASTO_NOINLINE void store_few(float* to, Vec x, Index count) {
  for (Index lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// For the end of a row: these touch at most `count` floats, and missing lanes are zero.
IMPASTO_INLINE Vec load(const float* from, Index count) { return count >= kLanes ? load(from) : load_few(from, count); }
IMPASTO_INLINE void store(float* to, Vec x, Index count) { count >= kLanes ? store(to, x) : store_few(to, x, count); }

IMPASTO_INLINE HalfBits load_halves(const void* from) {
  HalfBits halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return halves;
}

IMPASTO_INLINE Vec load(const BFloat16* from) { return Vec(__builtin_convertvector(load_halves(from), Bits) << 16); }

IMPASTO_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(load_halves(from)));  // GCC 12 warns about the unmasked form
#elif defined(IMPASTO_AVX2)
  return _mm256_cvtph_ps(__m128i(load_halves(from)));
#elif defined(IMPASTO_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
#else
  // Move the exponent from bias 15 to 127. A subnormal is given a leading one, which is then subtracted as a float.
  const Bits half = __builtin_convertvector(load_halves(from), Bits), exponent = half & 0x7c00;
  const Bits normal = ((half & 0x7fff) << 13) + (112u << 23);
  const Bits subnormal = Bits(Vec(normal + (1u << 23)) - 0x1p-14f);
  const Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + (112u << 23) : normal;
  return Vec(magnitude | (half & 0x8000) << 16);
#endif
}

// Calls `function` with the weights as a pointer to their stored type.
template <class Function>
IMPASTO_INLINE void with_elements(const PackedWeights& weights, Function function) {
  switch (weights.storage) {
    case Storage::f32:
      return function(static_cast<const float*>(weights.data));
    case Storage::f16:
      return function(static_cast<const Float16*>(weights.data));
    case Storage::bf16:
      return function(static_cast<const BFloat16*>(weights.data));
  }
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
