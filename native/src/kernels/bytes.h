// int8 arithmetic. Its operands are blocks of 32 bytes along the depth, four to a word. A block of a row
// and a block of an output each have a scale, so their products are summed as integers, exactly, and then as floats.
//
// A row's block fills one chunk of words: its codes, its scale, and its offset. So it lies where a chunk of 16-bit
// pairs would, and gemm.h serves both. A panel's block is [kCodeWords and then the scale][kPanel].
//
// IMPASTO_MODEL replaces the instructions with ordinary ones, for tests on CPUs that lack them.
#pragma once

#include "blocking.h"

namespace impasto {
namespace {

constexpr Index kPerWord = 2;  // chunks of channels in a chunk of words
constexpr Index kCodeWords = kBlockInputs / 4, kScaleWord = kCodeWords, kOffsetWord = kCodeWords + 1;
constexpr Index kPanelBlock = (kCodeWords + 1) * kPanel;

// x86 multiplies unsigned by signed bytes, so weights are stored plus 128, and a row's offset takes that away again.
//
// Without VNNI it also adds each pair of products in 16 bits, with saturation. A pair cannot reach that limit while its
// two activations add up to at most 128 in size, and the row's scale is chosen so that they do. The second of each pair
// is negated in both operands, so that it is the difference which counts: activations that share a sign lose nothing.
#if defined(IMPASTO_AMX) || defined(IMPASTO_NEON)
constexpr bool kSignedWeights = true, kPairsSaturate = false;
#elif defined(IMPASTO_VNNI)
constexpr bool kSignedWeights = false, kPairsSaturate = false;
#else
constexpr bool kSignedWeights = false, kPairsSaturate = true;
#endif
constexpr std::uint32_t kZeroWeights = kSignedWeights ? 0 : kPairsSaturate ? 0x7f807f80 : 0x80808080;

// Adds to each lane the products of its four bytes of a row and its four of the weights.
#if defined(IMPASTO_MODEL) || defined(IMPASTO_AMX)
IMPASTO_NOINLINE Vec add_products(Vec sums, Vec a, Vec b) {
  Ints total = Ints(sums);
  for (int up = 0; up < 32; up += 8) {
    total += (Ints(Bits(a) << up) >> 24) * (kSignedWeights ? Ints(Bits(b) << up) >> 24 : Ints(Bits(b) << up >> 24));
  }
  return Vec(total);
}
#elif defined(IMPASTO_NEON)
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) {
  return Vec(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
}
#elif defined(IMPASTO_VNNI)
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) {
  return Vec(_mm512_dpbusd_epi32(__m512i(sums), __m512i(b), __m512i(a)));
}
#else
#define IMPASTO_SATURATING
// Assembly, because GCC would put the additions off until the products no longer fit the registers.
IMPASTO_INLINE Vec products(Vec a, Vec b) {
  Vec sums;
  __asm__ volatile("vpmaddubsw %2, %1, %0; vpmaddwd %3, %0, %0" : "=&v"(sums) : "v"(b), "v"(a), "v"(Bits{} | 0x10001));
  return sums;
}
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) {
  __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products(a, b)));
  return sums;
}
#endif
#ifndef IMPASTO_SATURATING
IMPASTO_INLINE Vec products(Vec a, Vec b) { return add_products(Vec{}, a, b); }
#endif

// A word may look like any NaN, so it is never handled as a number.
IMPASTO_INLINE Vec splat_word(const float* word) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return Vec(Bits{} | bits);
}

}  // namespace
}  // namespace impasto
