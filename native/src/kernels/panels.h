// Reading packed weights, some chunks of one panel at a time.
#pragma once

#include "quantised.h"

namespace impasto {
namespace {

class Panels {
 public:
  // The room that `read` needs for this many chunks, counting each tap.
  static constexpr Index widened_floats(Index chunks) { return chunks * kChunkWeights / 2; }

  // `chunks` is the depth of a whole panel.
  Panels(const PackedWeights& weights, Index chunks, Index taps) : weights_(weights), chunks_(chunks), taps_(taps) {}

  // Plain weights are read where they lie. Quantised ones are widened into `room` and rounded to float16, so that the
  // kernels know nothing of blocks, and every back end sees the same numbers.
  Stored read(Index panel, Range chunks, float* room) const {
    if (weights_.blocks == Blocks::none) return {start_of(panel, chunks.begin), weights_.storage};
    widen(weights_.blocks, start_of(panel, 0), chunks, taps_, room);
    return {room, Storage::f16};
  }

  Lookahead lookahead(Index panel, Range chunks, Index steps) const {
    return {start_of(panel, chunks.begin), bytes(chunks.size), steps};
  }

 private:
  Index bytes(Index chunks) const {
    if (weights_.blocks == Blocks::none) return Stored{nullptr, weights_.storage}.bytes(chunks * taps_ * kChunkWeights);
    return chunks / 2 * taps_ * kPanel * kBlockFormats[int(weights_.blocks)].bytes;
  }
  const void* start_of(Index panel, Index chunk) const {
    return static_cast<const char*>(weights_.data) + bytes(panel * chunks_ + chunk);
  }

  const PackedWeights weights_;
  const Index chunks_, taps_;
};

}  // namespace
}  // namespace impasto
