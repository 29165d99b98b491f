// ConvRot's rotation. Its matrix is a Kronecker power of a 4 x 4 one, so it takes one pass for each factor. In the pass
// of stride s, element i becomes (x[i] + x[i ^ s] + x[i ^ 2s] - x[i ^ 3s]) / 2.
#pragma once

#include "blocking.h"
#include "stored.h"

namespace impasto {
namespace {

constexpr Index kMaxRotated = 256;

// x[i ^ Flip], for the vector of i that starts at `at`.
template <Index Flip, Index... Lane>
IMPASTO_INLINE Vec partners(const float* x, Index at, std::integer_sequence<Index, Lane...>) {
  const Vec whole = load(x + (at ^ (Flip & -kLanes)));
  return IMPASTO_SHUFFLE(whole, whole, (Lane ^ Flip % kLanes)...);
}

// Returns whichever of the two arrays holds the result.
template <Index Stride = 1>
IMPASTO_INLINE const float* mix(float* x, float* spare, Index size) {
  constexpr auto kAll = std::make_integer_sequence<Index, kLanes>{};
  for (Index at = 0; at < size; at += kLanes) {
    const Vec sum = load(x + at) + partners<Stride>(x, at, kAll) + partners<2 * Stride>(x, at, kAll);
    store(spare + at, (sum - partners<3 * Stride>(x, at, kAll)) * 0.5f);
  }
  if constexpr (4 * Stride < kMaxRotated) {
    if (4 * Stride < size) return mix<4 * Stride>(spare, x, size);
  }
  return spare;
}

void hadamard(const Hadamard& shared, ThreadPool& pool) {
  parallel_rows(pool, shared.runs, shared.size, [&](Range runs, float* scratch) {
    const Hadamard op = shared;  // a copy that stores cannot alias
    for (Index first = runs.begin * op.size; first < runs.end() * op.size; first += op.size) {
      for (Index at = 0; at < op.size; at += kLanes) store(scratch + at, load({op.x, op.storage}, first + at));
      const float* const mixed = mix(scratch, scratch + kMaxRotated, op.size);
      for (Index at = 0; at < op.size; at += kLanes) store({op.out, op.storage}, first + at, load(mixed + at));
    }
  });
}

}  // namespace
}  // namespace impasto
