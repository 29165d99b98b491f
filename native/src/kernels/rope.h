// Rotary positions: (a, b) becomes (a cos - b sin, a sin + b cos).
#pragma once

#include "fused_io.h"

namespace impasto {
namespace {

using Lanes = std::make_integer_sequence<Index, kLanes>;

// Neighbouring channels pair up, so each angle's cosine and sine lie in the lanes of its pair.
template <Index... Lane>
IMPASTO_INLINE void rotate_neighbours(Stored x, const float* rotations, Index size, Stored out,
                                      std::integer_sequence<Index, Lane...>) {
  for (Index at = 0; at < size; at += kLanes) {
    const Vec own = load(x, at, size - at), turn = load(rotations + at, size - at);
    const Vec other = IMPASTO_SHUFFLE(own, own, (Lane ^ 1)...), cosine = IMPASTO_SHUFFLE(turn, turn, (Lane & ~1)...);
    const Vec sine = IMPASTO_SHUFFLE(turn, turn, (Lane | 1)...) * Vec{(Lane & 1 ? 1.0f : -1.0f)...};
    store(out, at, own * cosine + other * sine, size - at);
  }
}

template <Index... Lane>
IMPASTO_INLINE void rotate_halves(Stored x, const float* rotations, Index pairs, Stored out,
                                  std::integer_sequence<Index, Lane...>) {
  for (Index at = 0; at < pairs; at += kLanes) {
    const Index left = pairs - at;
    const Vec low = load(rotations + 2 * at, 2 * left);
    const Vec high = 2 * left > kLanes ? load(rotations + 2 * at + kLanes, 2 * left - kLanes) : Vec{};
    const Vec cosine = IMPASTO_SHUFFLE(low, high, (2 * Lane)...), sine = IMPASTO_SHUFFLE(low, high, (2 * Lane + 1)...);
    const Vec a = load(x, at, left), b = load(x, pairs + at, left);
    store(out, at, a * cosine - b * sine, left);
    store(out, pairs + at, a * sine + b * cosine, left);
  }
}

void rope(const Rope& shared, ThreadPool& pool) {
  parallel_rows(pool, shared.images * shared.tokens, shared.heads * shared.head_size, [&](Range rows, float*) {
    const Rope op = shared;  // a copy that stores cannot alias
    const Index size = op.head_size;
    for (Index row = rows.begin; row < rows.end(); ++row) {
      const Index image = row / op.tokens, token = row % op.tokens;
      const float* const rotations = op.rotations + (image * op.tables / op.images * op.tokens + token) * size;
      for (Index head = 0; head < op.heads; ++head) {
        const Stored x = row_of(op.x, op.storage, image, token) + head * size;
        const Stored out = Stored{op.out, op.storage} + (row * op.heads + head) * size;
        op.halves ? rotate_halves(x, rotations, size / 2, out, Lanes{})
                  : rotate_neighbours(x, rotations, size, out, Lanes{});
      }
    }
  });
}

}  // namespace
}  // namespace impasto
