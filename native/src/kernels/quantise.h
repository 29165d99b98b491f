// Making GGUF's blocks of 32 from floats, in the layout of packing.h.
#pragma once

#include "blocks.h"

namespace impasto {
namespace {

template <Blocks Type>
struct BlockWriter {
  static constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  static constexpr bool kHasMinimum = kFormat.halves == 2;
  static constexpr Index kBytes = kFormat.bytes * kPanel;
  static constexpr int kBits = kFormat.bits, kLargest = (1 << kBits) - 1;
  static constexpr int kZero = kHasMinimum || kBits == 8 ? 0 : 1 << (kBits - 1);

  // Where each field starts, after the scales.
  static constexpr Index kMinima = 2 * kPanel, kFifthBits = kMinima + (kHasMinimum ? 2 * kPanel : 0);
  static constexpr Index kCodes = kFifthBits + (kBits == 5 ? 4 * kPanel : 0);

  // The very blocks that the gguf package makes. The second chunk lies `step` after the first.
  static void quantise(Stored from, Index step, std::uint8_t* block) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      Vec x[kBlockInputs];
      Vec least = splat(__builtin_inff()), most = -least, extreme{}, poison{};
      for (Index i = 0; i < kBlockInputs; ++i) {
        x[i] = load(from, i / kChunk * step + i % kChunk * kPanel + lane);
        least = min(least, x[i]);
        most = max(most, x[i]);
        extreme = magnitude(x[i]) > magnitude(extreme) ? x[i] : extreme;
        poison += x[i] * 0;  // NaN has to reach the result
      }
      const Vec scale = kBits == 8    ? magnitude(extreme) / 127
                        : kHasMinimum ? (most - least) / float(kLargest)
                                      : extreme / float(-kZero);
      const Vec inverse = scale == 0 ? Vec{} : 1 / scale;
      store({block, Storage::f16}, lane, scale + poison);
      if (kHasMinimum) store({block + kMinima, Storage::f16}, lane, least);

      Ints codes[kBlockInputs];
      for (Index i = 0; i < kBlockInputs; ++i) {
        const volatile Vec unfused = (kHasMinimum ? x[i] - least : x[i]) * inverse;
        codes[i] = nearest_code(unfused);
      }
      write_codes(codes, block + lane);
    }
  }

 private:
  static IMPASTO_INLINE Ints nearest_code(Vec x) {
    constexpr float kUnderHalf = 0x1.fffffep-2f;  // adding it and truncating rounds ties away from zero
    if (kBits == 8) return __builtin_convertvector(x + (x < 0 ? splat(-kUnderHalf) : splat(kUnderHalf)), Ints);
    return __builtin_convertvector(min(x + (kZero + 0.5f), splat(kLargest)), Ints);
  }

  static IMPASTO_INLINE void write_codes(const Ints (&codes)[kBlockInputs], std::uint8_t* block) {
    for (Index i = 0; i < kBlockInputs / (kBits == 8 ? 1 : 2); ++i) {
      store_int8(block + kCodes + i * kPanel, kBits == 8 ? codes[i] : (codes[i] & 15) | (codes[i + kChunk] & 15) << 4);
    }
    for (Index byte = 0; kBits == 5 && byte < 4; ++byte) {
      Ints bits{};
      for (int bit = 0; bit < 8; ++bit) bits |= (codes[8 * byte + bit] >> 4 & 1) << bit;
      store_int8(block + kFifthBits + byte * kPanel, bits);
    }
  }
};

void quantise(const Quantise& op, ThreadPool& pool) {
  const Index step = op.taps * kChunkWeights;
  parallel_rows(pool, op.elements / (2 * step), 2 * step, [&](Range pairs, float*) {
    with_type<Blocks::q8_0, Blocks::q5_0, Blocks::q5_1, Blocks::q4_0, Blocks::q4_1>(op.blocks, [&](auto type) {
      using Writer = BlockWriter<type.value>;
      for (Index pair = pairs.begin; pair < pairs.end(); ++pair) {
        for (Index tap = 0; tap < op.taps; ++tap) {
          const Stored from = Stored{op.packed, op.storage} + (2 * pair * step + tap * kChunkWeights);
          Writer::quantise(from, step, static_cast<std::uint8_t*>(op.out) + (pair * op.taps + tap) * Writer::kBytes);
        }
      }
    });
  });
}

}  // namespace
}  // namespace impasto
