// Rounds a product's operands to the blocks of bytes.h, just before they are multiplied. So weights stay as they are
// stored, and a token's outlier costs precision only in its own block.
#pragma once

#include "byte_microkernel.h"
#include "fused_io.h"
#include "panels.h"

namespace impasto {
namespace {

// The depth of a pass, in blocks. By a panel of 16: 14 KiB, in L1.
constexpr Index kBlockChunks = 24;

// Four signed bytes in each word, where code(i) is a block's i-th plus `Bias`. `zeros` is how four zeros are stored.
template <std::uint32_t Bias = 0, class Code>
IMPASTO_INLINE void pack_codes(Code code, std::uint32_t zeros, Vec (&words)[kCodeWords]) {
  IMPASTO_UNROLL
  for (int k = 0; k < kCodeWords; ++k) {
    const auto part = [&](int n) { return Bits(code(4 * k + n)) << 8 * n; };
    words[k] = Vec((part(0) + part(1) + part(2) + part(3) + (128 - Bias) * 0x01010101) ^ (0x80808080 ^ zeros));
  }
}

// Rounds a block in each lane, and returns the scales. Infinity and NaN end up in those, and so reach the result.
template <bool InPairs>
IMPASTO_INLINE Vec round_block(const Vec (&x)[kBlockInputs], std::uint32_t zeros, Vec (&words)[kCodeWords]) {
  Ints peak{};  // sizes compare as their bits do, and that way NaN is the largest
#pragma GCC unroll 4
  for (Index i = 0; i < kBlockInputs; i += 2) {
    const Ints larger = max(Ints(magnitude(x[i])), Ints(magnitude(x[i + 1])));
    peak = max(peak, InPairs ? max(larger, Ints(magnitude(x[i] - x[i + 1]))) : larger);
  }
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr std::uint32_t kRounderBits = 0x4b400000;
  const Vec inverse = 127 / max(Vec(peak), splat(0x1p-100f));
  const auto code = [&](int i) { return x[i] * (InPairs && i % 2 ? -inverse : inverse) + kRounder; };
  pack_codes<kRounderBits>(code, zeros, words);
  return Vec(peak) * (1.0f / 127);
}

// Some blocks of one pixel, written `to_step` apart. They are rounded with one in each lane, as weights are.
IMPASTO_NOINLINE void read_words(const Input& in, Pixel pixel, Range blocks, float* to, Index to_step) {
  alignas(kLineBytes) float values[kBlockChunks * kBlockInputs];
  read_chunks(in, pixel, {blocks.begin * kPerWord, blocks.size * kPerWord}, values, kChunk);
  for (Index first = 0; first < blocks.size; first += kLanes) {
    const Index count = min(kLanes, blocks.size - first);
    Vec x[kBlockInputs], words[kCodeWords], line[kOffsetWord + 1], square[kLanes];
    for (Index at = 0; at < kBlockInputs; at += kLanes) {
      IMPASTO_UNROLL
      for (Index n = 0; n < kLanes; ++n) square[n] = load(values + (first + min(n, count - 1)) * kBlockInputs + at);
      transpose(square);
      IMPASTO_UNROLL
      for (Index n = 0; n < kLanes; ++n) x[at + n] = square[n];
    }
    line[kScaleWord] = round_block<kPairsSaturate>(x, 0, words);
    Vec excess{};  // what weights of zero would give
    IMPASTO_UNROLL
    for (Index k = 0; k < kCodeWords; ++k) {
      line[k] = words[k];
      if (!kSignedWeights) excess = add_products(excess, words[k], Vec(Bits{} | kZeroWeights));
    }
    line[kOffsetWord] = __builtin_convertvector(-Ints(excess), Vec) * line[kScaleWord];
    IMPASTO_UNROLL
    for (Index at = 0; at <= kOffsetWord; at += kLanes) {
      IMPASTO_UNROLL
      for (Index n = 0; n < kLanes; ++n) square[n] = line[min(at + n, kOffsetWord)];
      transpose(square);
      IMPASTO_UNROLL
      for (Index n = 0; n < kLanes; ++n) {
        if (n < count) store(to + (first + n) * to_step + at, square[n]);
      }
    }
  }
}

// Writes a panel's blocks. fill(block, tap, lane, words) makes one vector of outputs' words, and returns their scales.
template <class Fill>
IMPASTO_INLINE void write_blocks(Index blocks, Index taps, float* to, Fill fill) {
  for (Index block = 0; block < blocks; ++block) {
    for (Index tap = 0; tap < taps; ++tap, to += kPanelBlock) {
      for (Index lane = 0; lane < kPanel; lane += kLanes) {
        Vec words[kCodeWords];
        store(to + kScaleWord * kPanel + lane, fill(block, tap, lane, words));
        arrange(words);
        IMPASTO_UNROLL
        for (Index k = 0; k < kCodeWords; ++k) store(to + k * kPanel + lane, words[k]);
      }
    }
  }
}

// For the types that are signed codes times a scale already. Nothing is rounded.
template <Blocks Type>
IMPASTO_NOINLINE void take_codes(const void* panel, Range chunks, Index taps, float* to) {
  write_blocks(chunks.size / 2, taps, to, [=](Index block, Index tap, Index lane, Vec(&words)[kCodeWords]) {
    Ints codes[kBlockInputs];
    Vec scale;
    for (Index half = 0; half < 2; ++half) {
      const QuantisedChunk<Type> from(panel, chunks.begin + 2 * block + half, taps, tap, lane);
#pragma GCC unroll 4
      for (int i = 0; i < kChunk; ++i) codes[half * kChunk + i] = from.code(i);
      scale = from.scale;
    }
    pack_codes([&](int i) { return codes[i]; }, kZeroWeights, words);
    return scale;
  });
}

// A panel's weights for some chunks of channels, as blocks.
const float* convert(const Panels& panels, Index panel, Range chunks, Index taps, float* widened, float* to) {
  const auto take = [&](auto type) { take_codes<type.value>(panels.start_of(panel), chunks, taps, to); };
  if (with_type<Blocks::q8_0, Blocks::q5_0, Blocks::q4_0, Blocks::int8>(panels.blocks(), take)) return to;
  const Stored weights = panels.read(panel, chunks, widened);
  write_blocks(divide_up(chunks.size, 2), taps, to, [=](Index block, Index tap, Index lane, Vec(&words)[kCodeWords]) {
    Vec x[kBlockInputs];
    for (Index chunk = 2 * block; chunk < 2 * block + 2; ++chunk) {
      Vec* const half = x + (chunk - 2 * block) * kChunk;
      if (chunk == chunks.size) {
        for (Index i = 0; i < kChunk; ++i) half[i] = Vec{};
        continue;
      }
      with_constant(weights.storage, [=](auto type) {
        const Stored from = Stored{weights.data, type.value} + ((chunk * taps + tap) * kChunkWeights + lane);
#pragma GCC unroll 8
        for (Index i = 0; i < kChunk; ++i) half[i] = load(from, i * kPanel);
      });
    }
    return round_block<false>(x, kZeroWeights, words);
  });
  return to;
}

}  // namespace
}  // namespace impasto
