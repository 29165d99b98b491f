// GGUF's block types, in the layout of packing.h. A block's outputs lie along the lanes, so nothing here crosses them.
#pragma once

#include "blocking.h"
#include "stored.h"

namespace impasto {
namespace {

constexpr Index kChunkWeights = kChunk * kPanel;
static_assert(kBlockInputs == 2 * kChunk);

template <Blocks Type>
struct BlockCodec {
  static constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  static constexpr Index kBytes = kFormat.bytes * kPanel;
  static constexpr int kBits = kFormat.bits, kLargest = (1 << kBits) - 1;
  static constexpr int kZero = kFormat.has_minimum || kBits == 8 ? 0 : 1 << (kBits - 1);

  // Where each field starts, after the scales.
  static constexpr Index kMinima = 2 * kPanel, kFifthBits = kMinima + (kFormat.has_minimum ? 2 * kPanel : 0);
  static constexpr Index kCodes = kFifthBits + (kBits == 5 ? 4 * kPanel : 0);

  // One of the block's two chunks, as float16.
  template <Index Half>
  static IMPASTO_INLINE void widen(const std::uint8_t* block, Stored to) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const Vec scale = load({block, Storage::f16}, lane);
      const Vec origin = kFormat.has_minimum ? load({block + kMinima, Storage::f16}, lane) : scale * float(-kZero);
      IMPASTO_UNROLL
      for (Index i = 0; i < kChunk; ++i) {
        const Vec code = __builtin_convertvector(code_at(block + lane, Half * kChunk + i), Vec);
        store(to, i * kPanel + lane, kBits == 8 ? code * scale : code * scale + origin);
      }
    }
  }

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
      const Vec scale = kBits == 8            ? magnitude(extreme) / 127
                        : kFormat.has_minimum ? (most - least) / float(kLargest)
                                              : extreme / float(-kZero);
      const Vec inverse = scale == 0 ? Vec{} : 1 / scale;
      store({block, Storage::f16}, lane, scale + poison);
      if (kFormat.has_minimum) store({block + kMinima, Storage::f16}, lane, least);

      Ints codes[kBlockInputs];
      for (Index i = 0; i < kBlockInputs; ++i) {
        const volatile Vec unfused = (kFormat.has_minimum ? x[i] - least : x[i]) * inverse;
        codes[i] = nearest_code(unfused);
      }
      write_codes(codes, block + lane);
    }
  }

 private:
  static IMPASTO_INLINE Ints code_at(const std::uint8_t* block, Index i) {
    if (kBits == 8) return load_int8(block + kCodes + i * kPanel);
    const Ints low = load_int8(block + kCodes + i % kChunk * kPanel) >> int(i / kChunk * 4) & 15;
    return kBits == 4 ? low
                      : low | (Ints(Bits(load_int8(block + kFifthBits + i / 8 * kPanel)) << 4 >> int(i % 8)) & 16);
  }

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

// Calls function(codec) with this type's BlockCodec.
template <int N = 1, class Function>
IMPASTO_INLINE void with_codec(Blocks type, Function function) {
  if (int(type) == N) return function(BlockCodec<Blocks(N)>{});
  if constexpr (N + 1 < sizeof kBlockFormats / sizeof(BlockFormat)) with_codec<N + 1>(type, function);
}

// Some chunks of a quantised panel, as float16 in the layout of an unquantised one.
IMPASTO_NOINLINE void widen(Blocks type, const void* panel, Range chunks, Index taps, void* to) {
  with_codec(type, [=](auto codec) {
    using Codec = decltype(codec);
    Stored next{to, Storage::f16};
    for (Index chunk = chunks.begin; chunk < chunks.end(); ++chunk) {
      const std::uint8_t* block = static_cast<const std::uint8_t*>(panel) + chunk / 2 * taps * Codec::kBytes;
      for (Index tap = 0; tap < taps; ++tap, block += Codec::kBytes, next = next + kChunkWeights) {
        chunk % 2 ? Codec::template widen<1>(block, next) : Codec::template widen<0>(block, next);
      }
    }
  });
}

[[maybe_unused]] void quantise(const Quantise& op, ThreadPool& pool) {
  const Index step = op.taps * kChunkWeights;
  parallel_rows(pool, op.elements / (2 * step), 2 * step, [&](Range pairs, float*) {
    with_codec(op.blocks, [&](auto codec) {
      for (Index pair = pairs.begin; pair < pairs.end(); ++pair) {
        for (Index tap = 0; tap < op.taps; ++tap) {
          const Stored from = Stored{op.packed, op.storage} + (2 * pair * step + tap * kChunkWeights);
          codec.quantise(from, step, static_cast<std::uint8_t*>(op.out) + (pair * op.taps + tap) * codec.kBytes);
        }
      }
    });
  });
}

}  // namespace
}  // namespace impasto
