// Reading quantised weights, in the layout of packing.h. A block's outputs lie along the lanes, so nothing here crosses
// them. Within a chunk of inputs, every type's weights are code * scale + origin.
#pragma once

#include "blocking.h"
#include "stored.h"

namespace impasto {
namespace {

constexpr Index kChunkWeights = kChunk * kPanel;
static_assert(kBlockInputs == 2 * kChunk);

// One chunk of inputs at one tap, for one vector of a panel's outputs.
template <Blocks Type>
class QuantisedChunk {
 public:
  static constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  static constexpr bool kHasOrigin = kFormat.halves == 2;

  IMPASTO_INLINE QuantisedChunk(const void* panel, Index chunk, Index taps, Index tap, Index lane)
      : block_(static_cast<const std::uint8_t*>(panel) +
               (kFormat.row_bytes + (chunk / kChunks * taps + tap) * kFormat.bytes) * kPanel),
        lane_(lane),
        part_(int(std::size_t(chunk) % kChunks)) {
    scale = kFormat.halves ? half(0) : load(static_cast<const float*>(panel) + lane);
    if constexpr (kHasOrigin) origin = half(1);
    if constexpr (kChunks > 2) apply_small_scales();
  }

  // Of the chunk's i-th input. It fits a signed byte.
  IMPASTO_INLINE Ints code(int i) const {
    constexpr int kZero = kHasOrigin ? 0 : 1 << (kFormat.bits - 1), kHeader = 2 * kFormat.halves;
    const int run = part_ / 2, at = part_ % 2 * kChunk + i;  // K-quants spread each run of 32 over 32 bytes
    if constexpr (kFormat.bits == 8) return byte(kHeader + at);
    if constexpr (kChunks == 2 && kFormat.bits == 4) return bits(kHeader + i, 4 * part_, 4) - kZero;
    if constexpr (kChunks == 2 && kFormat.bits == 5) {
      return (bits(kHeader + 4 + i, 4 * part_, 4) | bits(kHeader + at / 8, i % 8, 1) << 4) - kZero;
    }
    if constexpr (Type == Blocks::q2_k) return bits(16 + run / 4 * 32 + at, run % 4 * 2, 2);
    if constexpr (Type == Blocks::q3_k) {
      return (bits(32 + run / 4 * 32 + at, run % 4 * 2, 2) | bits(at, run, 1) << 2) - kZero;
    }
    if constexpr (Type == Blocks::q4_k) return bits(16 + run / 2 * 32 + at, run % 2 * 4, 4);
    if constexpr (Type == Blocks::q5_k)
      return bits(48 + run / 2 * 32 + at, run % 2 * 4, 4) | bits(16 + at, run, 1) << 4;
    const Ints low = bits(run / 4 * 64 + run % 2 * 32 + at, run / 2 % 2 * 4, 4);
    return (low | bits(128 + run / 4 * 32 + at, run % 4 * 2, 2) << 4) - kZero;
  }

  IMPASTO_INLINE Vec value(int i) const {
    return kHasOrigin ? floats(code(i)) * scale + origin : floats(code(i)) * scale;
  }

  Vec scale, origin{};

 private:
  static constexpr Index kChunks = kFormat.inputs / kChunk;

  static IMPASTO_INLINE Vec floats(Ints x) { return __builtin_convertvector(x, Vec); }
  IMPASTO_INLINE Ints byte(Index at) const { return load_int8(block_ + at * kPanel + lane_); }
  IMPASTO_INLINE Ints bits(Index at, int first, int count) const { return byte(at) >> first & ((1 << count) - 1); }
  IMPASTO_INLINE Vec half(Index index) const {
    return load({block_ + (kFormat.halves_at + 2 * index) * kPanel, Storage::f16}, lane_);
  }

  // A K-quant's chunk has small whole factors of its own for the block's scale and minimum.
  IMPASTO_INLINE void apply_small_scales() {
    Ints factor, minimum{};
    if constexpr (Type == Blocks::q2_k) {
      factor = bits(part_, 0, 4), minimum = bits(part_, 4, 4);
    } else if constexpr (Type == Blocks::q3_k) {
      factor = (bits(96 + part_ % 8, part_ / 8 * 4, 4) | bits(104 + part_ % 4, part_ / 4 * 2, 2) << 4) - 32;
    } else if constexpr (Type == Blocks::q6_k) {
      factor = byte(192 + part_);
    } else if (const int run = part_ / 2; run < 4) {
      factor = bits(4 + run, 0, 6), minimum = bits(8 + run, 0, 6);
    } else {
      factor = bits(8 + run, 0, 4) | bits(run, 6, 2) << 4, minimum = bits(8 + run, 4, 4) | bits(4 + run, 6, 2) << 4;
    }
    scale *= floats(factor);
    origin *= floats(-minimum);
  }

  const std::uint8_t* block_;
  Index lane_;
  int part_;  // which of the block's chunks
};

// Calls function(type), where `type.value` is this one of the listed types as a constant. False if it is not listed.
template <Blocks... Listed, class Function>
IMPASTO_INLINE bool with_type(Blocks type, Function function) {
  return ((type == Listed && (function(std::integral_constant<Blocks, Listed>{}), true)) || ...);
}

template <Blocks Type>
IMPASTO_NOINLINE void widen_as(const void* panel, Range chunks, Index taps, float* to) {
  for (Index chunk = chunks.begin; chunk < chunks.end(); ++chunk) {
    for (Index tap = 0; tap < taps; ++tap, to += kChunkWeights) {
      for (Index lane = 0; lane < kPanel; lane += kLanes) {
        const QuantisedChunk<Type> from(panel, chunk, taps, tap, lane);
#pragma GCC unroll 4
        for (int i = 0; i < kChunk; ++i) store(to + i * kPanel + lane, from.value(i));
      }
    }
  }
}

// The exact values of some chunks of a quantised panel, in the layout of an unquantised one.
void widen(Blocks type, const void* panel, Range chunks, Index taps, float* to) {
  using B = Blocks;
  with_type<B::q8_0, B::q5_0, B::q5_1, B::q4_0, B::q4_1, B::q2_k, B::q3_k, B::q4_k, B::q5_k, B::q6_k, B::int8>(
      type, [=](auto known) { widen_as<known.value>(panel, chunks, taps, to); });
}

}  // namespace
}  // namespace impasto
