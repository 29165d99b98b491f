// Brings a product's operands into words of float32 or of 16-bit pairs, which hold two chunks lane by lane.
#pragma once

#include "fused_io.h"
#include "microkernel.h"
#include "panels.h"

namespace impasto {
namespace {

// The depth at which a panel takes 20 KiB, and so stays in L1. Every width in the UNet is a multiple of it.
constexpr Index kCachedChunks = kPanel > 16 ? 10 : 20;

// The depth of a pass. With AVX-512's wide panels, float32 gains more from fewer passes than from L1; AMX is untimed.
constexpr Index kBlockChunks = kPerWord == 2 && kGrain == 1 ? kCachedChunks : 20;

// Some chunks of words of one pixel, written `to_step` apart.
IMPASTO_INLINE void read_words(const Input& in, Pixel pixel, Range chunks, float* to, Index to_step) {
  if constexpr (kPerWord == 1) return read_chunks(in, pixel, chunks, to, to_step);
  const Run run = pixel.index < 0 || in.affine || in.silu ? Run{} : run_at(in, pixel.index, chunks.begin * kPerWord);
  if (run.chunks >= chunks.size * kPerWord) {
    for (Index chunk = 0; chunk < chunks.size; ++chunk) {
      for (Index lane = 0; lane < kChunk; lane += kLanes) {
        store(to + chunk * to_step + lane, load_words(run.array, run.start + chunk * kPerWord * kChunk + lane, kChunk));
      }
    }
    return;
  }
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
      if (chunk + kPerWord <= chunks) {
#pragma GCC unroll 4
        for (Index at = 0; at < size; at += kLanes) store(words + at, load_words(from, at, size));
        continue;
      }
      for (Index at = 0; at < size; at += kLanes) {
        store(words + at, words_of([&](Index n) { return n == 0 ? load(from, at) : Vec{}; }));
      }
    }
  });
  return to;
}

}  // namespace
}  // namespace impasto
