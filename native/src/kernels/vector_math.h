// Exponentials and activations. NaN goes through all of them, so that it reaches the check on the result.
#pragma once

#include "simd.h"

namespace impasto {
namespace {

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, within 3e-7 relatively. It stops at 2^-100, so that products with it are not subnormal, which
// some CPUs take a hundred cycles over.
IMPASTO_INLINE Vec exp2(Vec x) {
  x = max(x, splat(-100.0f));
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = x + kRounder;
  const Vec f = x - (rounded - kRounder);
  // The minimax polynomial for 2^f on [-1/2, 1/2] that is exact at 0.
  Vec p = f * 1.32647272e-3f + 9.67151264e-3f;
  p = p * f + 5.55073374e-2f;
  p = p * f + 2.40222421e-1f;
  p = p * f + 6.93146978e-1f;
  p = p * f + 1.0f;
  return p * Vec(Bits(rounded) << 23);
}

// x * sigmoid(slope * x)
IMPASTO_INLINE Vec swish(Vec x, float slope) { return x / (1.0f + exp2(min(x * (-slope * kLog2E), splat(100.0f)))); }

IMPASTO_INLINE Vec silu(Vec x) { return swish(x, 1.0f); }

// x * Phi(x), with erfc from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
IMPASTO_INLINE Vec gelu(Vec x) {
  const Vec size = Vec(Bits(x) & 0x7fffffff);
  const Vec t = 1.0f / (size * (0.3275911f * 0.70710678f) + 1.0f);
  Vec p = t * (1.061405429f / 2) - 1.453152027f / 2;
  p = p * t + 1.421413741f / 2;
  p = p * t - 0.284496736f / 2;
  p = p * t + 0.254829592f / 2;
  return max(x, Vec{}) - size * t * p * exp2(x * x * (-kLog2E / 2));
}

// geglu needs two vectors, and is left to the caller.
IMPASTO_INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::none) return x;
  return activation == Activation::gelu ? gelu(x) : swish(x, activation == Activation::quick_gelu ? 1.702f : 1.0f);
}

}  // namespace
}  // namespace impasto
