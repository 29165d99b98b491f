// Brings a product's operands into words of float32 or of 16-bit pairs, which hold two chunks lane by lane.
#pragma once

#include "fused_io.h"
#include "microkernel.h"
#include "panels.h"

namespace impasto {
namespace {

// The depth of a pass. By a panel of 16: 20 KiB, in L1. Every width in the UNet is a multiple of it.
constexpr Index kBlockChunks = 20;

// Some chunks of words of one pixel, written `to_step` apart.
IMPASTO_INLINE void read_words(const Input& in, Pixel pixel, Range chunks, float* to, Index to_step) {
  if constexpr (kPerWord == 1) return read_chunks(in, pixel, chunks, to, to_step);
  alignas(kLineBytes) float values[kBlockChunks * kPerWord * kChunk];
  read_chunks(in, pixel, {chunks.begin * kPerWord, chunks.size * kPerWord}, values, kChunk);
  for (Index chunk = 0; chunk < chunks.size; ++chunk) {
    for (Index lane = 0; lane < kChunk; lane += kLanes) {
      const auto part = [&](Index n) { return load(values + (chunk * kPerWord + n) * kChunk + lane); };
      store(to + chunk * to_step + lane, words_of(part));
    }
  }
}

// A panel's weights for some chunks of channels, as words. Converting them here, once per block of pixels, costs far
// less than doing so in the inner loop.
const float* convert(const Panels& panels, Index panel, Range some, Index taps, float* widened, float* to) {
  const Stored weights = panels.read(panel, some, widened);
  const Index chunks = some.size;
  if (kPerWord == 1 && weights.storage == Storage::f32) return static_cast<const float*>(weights.data);
  const Index size = taps * kChunk * kPanel;
  with_constant(weights.storage, [=](auto type) {
    for (Index chunk = 0; chunk < chunks; chunk += kPerWord) {
      const Stored from = Stored{weights.data, type.value} + chunk * size;
      float* const words = to + chunk / kPerWord * size;
#pragma GCC unroll 4
      for (Index at = 0; at < size; at += kLanes) {
        const auto part = [&](Index n) { return n == 0 || chunk + n < chunks ? load(from, n * size + at) : Vec{}; };
        store(words + at, words_of(part));
      }
    }
  });
  return to;
}

}  // namespace
}  // namespace impasto
