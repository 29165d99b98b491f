// Reading packed weights, some chunks of one panel at a time.
#pragma once

#include "blocks.h"

namespace impasto {
namespace {

class Panels {
 public:
  // The room that `read` needs for this many chunks, counting each tap.
  static constexpr Index widened_floats(Index chunks) { return chunks * kChunkWeights; }

  // `chunks` is the depth of a whole panel.
  Panels(const PackedWeights& weights, Index chunks, Index taps) : weights_(weights), chunks_(chunks), taps_(taps) {}

  Blocks blocks() const { return weights_.blocks; }
  const char* start_of(Index panel) const { return static_cast<const char*>(weights_.data) + panel * offset(chunks_); }

  // Plain weights are read where they lie. Quantised ones are widened into `room`, so that the kernels know nothing of
  // blocks.
  Stored read(Index panel, Range chunks, float* room) const {
    if (blocks() == Blocks::none) return {start_of(panel) + offset(chunks.begin), weights_.storage};
    widen(blocks(), start_of(panel), chunks, taps_, room);
    return {room, Storage::f32};
  }

  Lookahead lookahead(Index panel, Range chunks, Index steps) const {
    const Index begin = offset(chunks.begin), block_chunks = max<Index>(format().inputs / kChunk, 1);
    return {start_of(panel) + begin, offset(chunks.end() + block_chunks - 1) - begin, steps};
  }

 private:
  const BlockFormat& format() const { return kBlockFormats[int(blocks())]; }

  // The bytes of a panel that lie before a chunk, or before the block that holds it.
  Index offset(Index chunk) const {
    if (blocks() == Blocks::none) return Stored{nullptr, weights_.storage}.bytes(chunk * taps_ * kChunkWeights);
    return (format().row_bytes + chunk * kChunk / format().inputs * taps_ * format().bytes) * kPanel;
  }

  const PackedWeights weights_;
  const Index chunks_, taps_;
};

}  // namespace
}  // namespace impasto
