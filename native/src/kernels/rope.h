// Rotary positions: (a, b) becomes (a cos - b sin, a sin + b cos).
#pragma once

#include "fused_io.h"

namespace impasto {
namespace {

static_assert(2 * round_up(kMaxHeadSize, kLanes) <= kScratchFloats);

// The layout is a constant so that compilers vectorise the loop.
template <bool Halves>
IMPASTO_INLINE void rotate(const float* __restrict x, const float* __restrict rotations, Index pairs,
                           float* __restrict out) {
  for (Index pair = 0; pair < pairs; ++pair) {
    const Index a = Halves ? pair : 2 * pair, b = Halves ? pair + pairs : 2 * pair + 1;
    const float cosine = rotations[2 * pair], sine = rotations[2 * pair + 1];
    out[a] = x[a] * cosine - x[b] * sine;
    out[b] = x[a] * sine + x[b] * cosine;
  }
}

void rope(const Rope& shared, ThreadPool& pool) {
  parallel_rows(pool, shared.images * shared.tokens, shared.heads * shared.head_size, [&](Range rows, float* scratch) {
    const Rope op = shared;  // a copy that stores cannot alias
    const Index size = op.head_size;
    float* const rotated = scratch + round_up(size, kLanes);
    for (Index row = rows.begin; row < rows.end(); ++row) {
      const Index image = row / op.tokens, token = row % op.tokens;
      const float* const rotations = op.rotations + (image * op.tables / op.images * op.tokens + token) * size;
      for (Index head = 0; head < op.heads; ++head) {
        const float* const x = as_floats(row_of(op.x, op.storage, image, token) + head * size, size, scratch);
        op.halves ? rotate<true>(x, rotations, size / 2, rotated) : rotate<false>(x, rotations, size / 2, rotated);
        const Stored out = Stored{op.out, op.storage} + (row * op.heads + head) * size;
        for (Index at = 0; at < size; at += kLanes) store(out, at, load(rotated + at, size - at), size - at);
      }
    }
  });
}

}  // namespace
}  // namespace impasto
