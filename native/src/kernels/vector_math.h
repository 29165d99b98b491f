// Exponentials and activations. NaN goes through all of them, so that it reaches the check on the result.
//
// Each is a chain of some forty cycles, and a CPU looks too few instructions ahead to overlap many. So they take a
// Batch of vectors as well as one, and then work on its members in step, at two or three times the rate.
#pragma once

#include "simd.h"

namespace impasto {
namespace {

template <Index N>
struct Batch {
  // The members are `step` floats apart.
  static IMPASTO_INLINE Batch from(const float* data, Index step = kLanes) {
    Batch batch;
    IMPASTO_UNROLL
    for (Index i = 0; i < N; ++i) batch.members[i] = load(data + i * step);
    return batch;
  }

  template <class Function>
  IMPASTO_INLINE Vec reduce(Function function) const {
    Vec result = members[0];
    IMPASTO_UNROLL
    for (Index i = 1; i < N; ++i) result = function(result, members[i]);
    return result;
  }

  Vec members[N];
};

template <Index N>
IMPASTO_INLINE Vec member(const Batch<N>& x, Index i) {
  return x.members[i];
}
IMPASTO_INLINE Vec member(Vec x, Index) { return x; }
IMPASTO_INLINE Vec member(float x, Index) { return splat(x); }

// function(x, others...) for each member of x. The others may be batches, vectors or numbers.
template <class Function, Index N, class... Others>
IMPASTO_INLINE Batch<N> map(Function function, const Batch<N>& x, const Others&... others) {
  Batch<N> result;
  IMPASTO_UNROLL
  for (Index i = 0; i < N; ++i) result.members[i] = function(x.members[i], member(others, i)...);
  return result;
}

template <class Function, class... Others>
IMPASTO_INLINE Vec map(Function function, Vec x, const Others&... others) {
  return function(x, member(others, 0)...);
}

template <Index N, class Other>
IMPASTO_INLINE Batch<N> operator+(const Batch<N>& x, const Other& y) {
  return map([](Vec a, Vec b) { return a + b; }, x, y);
}
template <Index N, class Other>
IMPASTO_INLINE Batch<N> operator-(const Batch<N>& x, const Other& y) {
  return map([](Vec a, Vec b) { return a - b; }, x, y);
}
template <Index N, class Other>
IMPASTO_INLINE Batch<N> operator*(const Batch<N>& x, const Other& y) {
  return map([](Vec a, Vec b) { return a * b; }, x, y);
}
template <Index N, class Other>
IMPASTO_INLINE Batch<N> operator/(const Batch<N>& x, const Other& y) {
  return map([](Vec a, Vec b) { return a / b; }, x, y);
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, within 3e-7 relatively, or with `Coarse` 1.1e-4, a fortieth of bfloat16's rounding. It stops at
// 2^-100, so that products with it are not subnormal, which some CPUs take a hundred cycles over.
template <bool Coarse = false, class V>
IMPASTO_INLINE V exp2(const V& exponent) {
  const V x = map([](Vec a) { return max(a, splat(-100.0f)); }, exponent);
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const V rounded = x + kRounder;
  const V f = x - (rounded - kRounder);
  // The minimax polynomials for 2^f on [-1/2, 1/2] that are exact at 0.
  V p;
  if constexpr (Coarse) {
    p = f * 5.50089311e-2f + 2.42210959e-1f;
    p = p * f + 6.93282927e-1f;
  } else {
    p = f * 1.32647272e-3f + 9.67151264e-3f;
    p = p * f + 5.55073374e-2f;
    p = p * f + 2.40222421e-1f;
    p = p * f + 6.93146978e-1f;
  }
  p = p * f + 1.0f;
  return p * map([](Vec a) { return Vec(Bits(a) << 23); }, rounded);
}

// x * sigmoid(slope * logit)
template <class V>
IMPASTO_INLINE V logistic_gate(const V& x, const V& logit, float slope) {
  return x / (exp2(map([](Vec a) { return min(a, splat(100.0f)); }, logit * (-slope * kLog2E))) + 1.0f);
}

template <class V>
IMPASTO_INLINE V silu(const V& x) {
  return logistic_gate(x, x, 1.0f);
}

// x * Phi(x), with erfc from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
template <class V>
IMPASTO_INLINE V gelu(const V& x) {
  const V size = map([](Vec a) { return magnitude(a); }, x);
  const V t = map([](Vec a) { return 1.0f / a; }, size * (0.3275911f * 0.70710678f) + 1.0f);
  const V bell = size * exp2(x * x * (-kLog2E / 2));
  V p = t * (1.061405429f / 2) - 1.453152027f / 2;
  p = p * t + 1.421413741f / 2;
  p = p * t - 0.284496736f / 2;
  p = p * t + 0.254829592f / 2;
  return map([](Vec a) { return max(a, Vec{}); }, x) - p * t * bell;
}

template <class V>
IMPASTO_INLINE V activate(const V& x, Activation activation) {
  switch (activation) {
    case Activation::none:
    case Activation::geglu:  // it needs two operands, and is left to the caller
      break;
    case Activation::silu:
      return silu(x);
    case Activation::gelu:
      return gelu(x);
    case Activation::quick_gelu:
      return logistic_gate(x, x, 1.702f);
    case Activation::gelu_tanh:
      return logistic_gate(x, x * (x * x * 0.044715f + 1.0f), 1.59576912f);
    case Activation::tanh:
      return logistic_gate(map([](Vec) { return splat(2); }, x), x, 2.0f) - 1.0f;
  }
  return x;
}

}  // namespace
}  // namespace impasto
