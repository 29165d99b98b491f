// One tile of a product in int8 arithmetic. bytes.h describes the operands.
#pragma once

#include "bytes.h"
#include "tiles.h"

#ifdef IMPASTO_AMX
#include "amx.h"
#endif

namespace impasto {
namespace {

using TileSums = Vec[kTileRows][kPanelVectors];  // they hold integers

// `sum_block` multiplies one block of a tile's rows by one of a panel, whose words `arrange` has put in its order.
#if defined(IMPASTO_AMX)

IMPASTO_INLINE void arrange(Vec (&)[kCodeWords]) {}

IMPASTO_INLINE void sum_block(const float* a, const float* b, TileSums& sums) {
  float *const upper = reinterpret_cast<float*>(sums), *const lower = upper + kGrain * kPanel;
  amx_zero<0>(), amx_zero<1>(), amx_zero<2>(), amx_zero<3>();
  amx_load<4, true>(a, kChunk), amx_load<6>(b, kPanel), amx_add_products<0, 4, 6>();
  amx_load<7>(b + kLanes, kPanel), amx_add_products<1, 4, 7>();
  amx_load<5, true>(a + kGrain * kChunk, kChunk), amx_add_products<2, 5, 6>(), amx_add_products<3, 5, 7>();
  amx_store<0>(upper, kPanel), amx_store<1>(upper + kLanes, kPanel);
  amx_store<2>(lower, kPanel), amx_store<3>(lower + kLanes, kPanel);
}

#elif defined(IMPASTO_I8MM)

struct TileRegisters {};

// SMMLA multiplies two rows by two outputs over two words, and wants each one's two words together.
IMPASTO_INLINE void arrange(Vec (&words)[kCodeWords]) {
  IMPASTO_UNROLL
  for (Index k = 0; k < kCodeWords; k += 2) {
    const Vec first = vzip1q_f32(words[k], words[k + 1]);
    words[k + 1] = vzip2q_f32(words[k], words[k + 1]);
    words[k] = first;
  }
}

IMPASTO_INLINE void sum_block(const float* a, const float* b, TileSums& sums) {
  int32x4_t squares[kTileRows / 2][kPanelVectors][2] = {};
  IMPASTO_UNROLL
  for (Index k = 0; k < kCodeWords; k += 2) {
    IMPASTO_UNROLL
    for (Index pair = 0; pair < kTileRows / 2; ++pair) {
      const float* const upper = a + 2 * pair * kChunk + k;
      const int8x16_t rows = int8x16_t(vcombine_f32(vld1_f32(upper), vld1_f32(upper + kChunk)));
      IMPASTO_UNROLL
      for (Index n = 0; n < 2 * kPanelVectors; ++n) {
        int32x4_t& square = squares[pair][n / 2][n % 2];
        square = vmmlaq_s32(square, rows, int8x16_t(load(b + (k + n % 2) * kPanel + n / 2 * kLanes)));
      }
    }
  }
  IMPASTO_UNROLL
  for (Index n = 0; n < kTileRows / 2 * kPanelVectors; ++n) {
    const Index pair = n / kPanelVectors, v = n % kPanelVectors;
    const int64x2_t left = int64x2_t(squares[pair][v][0]), right = int64x2_t(squares[pair][v][1]);
    sums[2 * pair][v] = Vec(vzip1q_s64(left, right));
    sums[2 * pair + 1][v] = Vec(vzip2q_s64(left, right));
  }
}

#else

struct TileRegisters {};

IMPASTO_INLINE void arrange(Vec (&)[kCodeWords]) {}

IMPASTO_INLINE void sum_block(const float* a, const float* b, TileSums& sums) {
  IMPASTO_UNROLL
  for (Index k = 0; k < kCodeWords; ++k) {
    Vec weights[kPanelVectors];
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) weights[v] = load(b + k * kPanel + v * kLanes);
    IMPASTO_UNROLL
    for (Index row = 0; row < kTileRows; ++row) {
      const Vec codes = splat_word(a + row * kChunk + k);
      IMPASTO_UNROLL
      for (Index v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = k == 0 ? products(codes, weights[v]) : add_products(sums[row][v], codes, weights[v]);
      }
    }
  }
}

#endif

// As in microkernel.h, but always for a whole tile, for which c has room. Its sums stay in memory, since the integer
// ones take the registers.
IMPASTO_NOINLINE void multiply(Index, PackedTile tile, const float* b, Index depth, float* c, bool accumulate) {
  if (!accumulate) {
    IMPASTO_UNROLL
    for (Index at = 0; at < kTileRows * kPanel; at += kLanes) store(c + at, Vec{});
  }
  for (Index block = 0; block < depth / kChunk; ++block, b += kPanelBlock) {
    const float* const a = tile.chunk(block);
    TileSums sums;
    sum_block(a, b, sums);
    Vec scales[kPanelVectors];
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) scales[v] = load(b + kScaleWord * kPanel + v * kLanes);
    IMPASTO_UNROLL
    for (Index row = 0; row < kTileRows; ++row) {
      const Vec scale = splat(a[row * kChunk + kScaleWord]), offset = splat(a[row * kChunk + kOffsetWord]);
      IMPASTO_UNROLL
      for (Index v = 0; v < kPanelVectors; ++v) {
        const Vec sum = __builtin_convertvector(Ints(sums[row][v]), Vec);
        float* const to = c + row * kPanel + v * kLanes;
        store(to, load(to) + (kSignedWeights ? sum * scale : sum * scale + offset) * scales[v]);
      }
    }
    __asm__ volatile("" ::: "memory");  // or GCC keeps a second copy of c on the stack
  }
}

}  // namespace
}  // namespace impasto
