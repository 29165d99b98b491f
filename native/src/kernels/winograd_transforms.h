// The one-dimensional transforms of Winograd's F(m, 3), derived at compile time from its interpolation points.
//
// The m + 2 points are 0, pairs +p and -p, and infinity, in that order. A pair shares the even and the odd part of each
// sum. The Lagrange denominators are moved from the filter transform, which runs most often, to the output transform.
#pragma once

#include "simd.h"

namespace impasto {
namespace {

struct Points2 {
  static constexpr double kPairs[] = {1};
};
struct Points4 {  // half the error of 1 and 2
  static constexpr double kPairs[] = {2.0 / 3, 3.0 / 2};
};
struct Points4WithOne {  // for upsampled inputs: see `kVanishing`
  static constexpr double kPairs[] = {1, 1.0 / 2};
};
struct Points6 {
  static constexpr double kPairs[] = {1, 2, 1.0 / 2};
};

template <Index Pairs>
struct Coefficients {
  float point[Pairs];
  float all[Pairs + 1];        // of the product of (y - p^2) over all pairs, lowest power first
  float others[Pairs][Pairs];  // likewise, without one pair
  float output[Pairs][2 * Pairs], output_of_zero;
};

template <Index Pairs>
constexpr Coefficients<Pairs> derive(const double (&points)[Pairs]) {
  Coefficients<Pairs> result{};
  for (Index without = 0; without <= Pairs; ++without) {
    const double p = without < Pairs ? points[without] : 0;
    double product[Pairs + 1] = {1}, at_p = 1;
    for (Index pair = 0; pair < Pairs; ++pair) {
      if (pair == without) continue;
      const double root = points[pair] * points[pair];
      for (Index power = Pairs; power >= 0; --power) {
        product[power] = (power ? product[power - 1] : 0) - root * product[power];
      }
      at_p *= p * p - root;
    }
    if (without == Pairs) {
      for (Index power = 0; power <= Pairs; ++power) result.all[power] = float(product[power]);
      result.output_of_zero = float(1 / at_p);
    } else {
      result.point[without] = float(p);
      for (Index power = 0; power < Pairs; ++power) result.others[without][power] = float(product[power]);
      double weight = 1 / (2 * p * p * at_p);
      for (Index power = 0; power < 2 * Pairs; ++power, weight *= p) result.output[without][power] = float(weight);
    }
  }
  return result;
}

template <class Points>
struct Transforms {
  static constexpr Index kPairs = sizeof Points::kPairs / sizeof(double);
  static constexpr Index kOutputs = 2 * kPairs, kInputs = kOutputs + 2;
  static constexpr Coefficients<kPairs> k = derive(Points::kPairs);

  // An upsampled input runs a, b, b, c, c, d, whose transform at the point -1 is zero. Its row and column of products
  // can be skipped: 25 are left of F(4,3)'s 36, and 49 of F(6,3)'s 64. This is that point's index, if there is one.
  static constexpr Index kVanishing = Points::kPairs[0] == 1 ? 2 : -1;

  static IMPASTO_INLINE void input(const Vec (&d)[kInputs], Vec (&v)[kInputs]) {
    Vec zero = d[kOutputs], infinity = d[kOutputs + 1];
    IMPASTO_UNROLL
    for (Index pair = 0; pair < kPairs; ++pair) {
      zero += k.all[pair] * d[2 * pair];
      infinity += k.all[pair] * d[2 * pair + 1];
      Vec even = d[kOutputs], odd = d[kOutputs - 1];
      IMPASTO_UNROLL
      for (Index power = 0; power < kPairs - 1; ++power) {
        even += k.others[pair][power] * d[2 * power + 2];
        odd += k.others[pair][power] * d[2 * power + 1];
      }
      v[2 * pair + 1] = even + k.point[pair] * odd;
      v[2 * pair + 2] = even - k.point[pair] * odd;
    }
    v[0] = zero;
    v[kInputs - 1] = infinity;
  }

  // The point with this index, which is neither the first nor the last.
  static float point(Index index) { return index % 2 ? k.point[index / 2] : -k.point[index / 2 - 1]; }

  static IMPASTO_INLINE void filter(const Vec (&g)[3], Vec (&u)[kInputs]) {
    u[0] = g[0];
    IMPASTO_UNROLL
    for (Index pair = 0; pair < kPairs; ++pair) {
      const Vec even = g[0] + (k.point[pair] * k.point[pair]) * g[2];
      u[2 * pair + 1] = even + k.point[pair] * g[1];
      u[2 * pair + 2] = even - k.point[pair] * g[1];
    }
    u[kInputs - 1] = g[2];
  }

  static IMPASTO_INLINE void output(const Vec (&m)[kInputs], Vec (&y)[kOutputs]) {
    IMPASTO_UNROLL
    for (Index pair = 0; pair < kPairs; ++pair) {
      const Vec sum = m[2 * pair + 1] + m[2 * pair + 2], difference = m[2 * pair + 1] - m[2 * pair + 2];
      IMPASTO_UNROLL
      for (Index power = 0; power < kOutputs; ++power) {
        const Vec term = k.output[pair][power] * (power % 2 ? difference : sum);
        y[power] = pair ? y[power] + term : term;
      }
    }
    y[0] += k.output_of_zero * m[0];
    y[kOutputs - 1] += m[kInputs - 1];
  }
};

}  // namespace
}  // namespace impasto
