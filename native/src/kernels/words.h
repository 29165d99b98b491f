// The operands of a product are 32-bit words, kept in arrays of float. A word is one float32, or two 16-bit numbers
// from different depths, and a step of the product adds both of their products to a sum. So 16-bit arithmetic has the
// same layouts and loops as float32, over half the depth. Any two depths may pair up, if both operands agree on them.
//
// IMPASTO_MODEL replaces the instructions with ordinary ones that round alike, for tests on CPUs that lack them.
#pragma once

#include "stored.h"

namespace impasto {
namespace {

#if defined(IMPASTO_BF16_WORDS) || defined(IMPASTO_F16_WORDS)
#define IMPASTO_PAIRED
constexpr Index kPerWord = 2;
#else
constexpr Index kPerWord = 1;
#endif

// float16 products are summed in float16, as twice as many lanes, so sums must be moved to float32 every few steps.
#ifdef IMPASTO_F16_WORDS
constexpr bool kNarrowSums = true;
#else
constexpr bool kNarrowSums = false;
#endif

#if !defined(IMPASTO_PAIRED)

IMPASTO_INLINE Vec to_words(const Vec (&x)[1]) { return x[0]; }
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) {
#ifdef IMPASTO_AVX2
  // Left to choose the instruction's form, GCC moves the sums from register to register until some spill.
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#else
  return sums + a * b;
#endif
}

#elif defined(IMPASTO_MODEL)

IMPASTO_INLINE Vec half(Vec words, int index) {
  const HalfBits halves = __builtin_convertvector(Bits(words) >> 16 * index, HalfBits);
  return kNarrowSums ? from_f16(halves) : from_bf16(halves);
}
IMPASTO_NOINLINE Vec to_words(const Vec (&x)[2]) {
  const auto rounded = [](Vec y) { return __builtin_convertvector(kNarrowSums ? to_f16(y) : to_bf16(y), Bits); };
  return Vec(rounded(x[0]) | rounded(x[1]) << 16);
}
IMPASTO_NOINLINE Vec add_products(Vec sums, Vec a, Vec b) {
  if (!kNarrowSums) return sums + half(a, 0) * half(b, 0) + half(a, 1) * half(b, 1);
  return to_words({half(sums, 0) + half(a, 0) * half(b, 0), half(sums, 1) + half(a, 1) * half(b, 1)});
}

#elif defined(__AVX512BF16__)

IMPASTO_INLINE Vec to_words(const Vec (&x)[2]) {
  const Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, interleave = lanes | (lanes + 16) << 16;
  return Vec(_mm512_permutexvar_epi16(__m512i(interleave), __m512i(_mm512_cvtne2ps_pbh(x[1], x[0]))));
}
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }

#else  // NEON

IMPASTO_INLINE Vec to_words(const Vec (&x)[2]) {
  const float32x4_t first = vzip1q_f32(x[0], x[1]), second = vzip2q_f32(x[0], x[1]);
#ifdef IMPASTO_F16_WORDS
  return vreinterpretq_f32_f16(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
#else
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
#endif
}
IMPASTO_INLINE Vec add_products(Vec sums, Vec a, Vec b) {
#ifdef IMPASTO_F16_WORDS
  const float16x8_t before = vreinterpretq_f16_f32(sums);
  return vreinterpretq_f32_f16(vfmaq_f16(before, vreinterpretq_f16_f32(a), vreinterpretq_f16_f32(b)));
#else
  return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
#endif
}

#endif

// What `add_products` has summed, as floats.
IMPASTO_INLINE Vec widen_sums(Vec sums) {
#if !defined(IMPASTO_F16_WORDS)
  return sums;
#elif defined(IMPASTO_MODEL)
  return from_f16(to_f16(half(sums, 0) + half(sums, 1)));
#else
  const float16x8_t halves = vreinterpretq_f16_f32(sums);
  return vcvt_f32_f16(vget_low_f16(vpaddq_f16(halves, halves)));
#endif
}

// The words whose n-th numbers are part(n).
template <class Part>
IMPASTO_INLINE Vec words_of(Part part) {
  Vec parts[kPerWord];
  IMPASTO_UNROLL
  for (Index n = 0; n < kPerWord; ++n) parts[n] = part(n);
  return to_words(parts);
}

// The words whose n-th numbers are stored from `at + n * step` on. Numbers of the words' own type are only moved.
IMPASTO_INLINE Vec load_words(Stored from, Index at, Index step) {
  if (kPerWord == 2 && from.storage == (kNarrowSums ? Storage::f16 : Storage::bf16)) {
    return Vec(zero_extended(load_halves(from, at)) | zero_extended(load_halves(from, at + step)) << 16);
  }
  return words_of([&](Index n) { return load(from, at + n * step); });
}

// A pair may look like any NaN, so it is never handled as a number.
IMPASTO_INLINE Vec splat_word(const float* word) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return kPerWord == 1 ? splat(*word) : Vec(Bits{} | bits);
}

}  // namespace
}  // namespace impasto
