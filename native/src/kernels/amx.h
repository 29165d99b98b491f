// The product's tile in AMX's eight registers of 16 x 16 words: 2 x 2 of sums, two of a and two of b, so that each
// load serves two products. A chunk of a tile's rows and 16 rows of a panel already lie as the registers want them.
#pragma once

#ifdef IMPASTO_BYTES
#include "bytes.h"
#else
#include "words.h"
#endif

namespace impasto {
namespace {

// The words of depth that one instruction takes. A block of bytes fills only half of a register.
#ifdef IMPASTO_BYTES
constexpr std::uint8_t kStepWords = kCodeWords;
#define IMPASTO_TILE_PRODUCT "tdpbssd"
#else
constexpr std::uint8_t kStepWords = kChunk;
#define IMPASTO_TILE_PRODUCT "tdpbf16ps"
#endif

#ifndef IMPASTO_MODEL

// Assembly, because GCC 12's intrinsics do not tell the compiler what memory they touch. Strides count words.
template <int Register, bool Streams = false>
IMPASTO_INLINE void amx_load(const float* from, Index stride) {
  if constexpr (Streams) {  // leaves L1 to the other operand
    __asm__ volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
  } else {
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
  }
}
template <int Register>
IMPASTO_INLINE void amx_store(float* to, Index stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
}
template <int Register>
IMPASTO_INLINE void amx_zero() {
  __asm__ volatile("tilezero %%tmm%c0" ::"i"(Register));
}
template <int C, int A, int B>
IMPASTO_INLINE void amx_add_products() {
  __asm__ volatile(IMPASTO_TILE_PRODUCT " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

// Gives the registers their shape for one task. Releasing them spares the system 8 KiB at each switch of thread.
struct TileRegisters {
  TileRegisters() {
    struct alignas(64) Shapes {
      std::uint8_t palette, unused[15];
      std::uint16_t row_bytes[16];
      std::uint8_t rows[16];
    };
    static constexpr Shapes kShapes{1,
                                    {},
                                    {64, 64, 64, 64, 4 * kStepWords, 4 * kStepWords, 64, 64},
                                    {16, 16, 16, 16, 16, 16, kStepWords, kStepWords}};
    __asm__ volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~TileRegisters() { __asm__ volatile("tilerelease"); }
};

#else

thread_local float registers[8][kGrain][kLanes];

template <int Register, bool Streams = false>
void amx_load(const float* from, Index stride) {
  constexpr Index kRows = Register < 6 ? kGrain : kStepWords;
  for (Index row = 0; row < kRows; ++row) store(registers[Register][row], load(from + row * stride));
}
template <int Register>
void amx_store(float* to, Index stride) {
  for (Index row = 0; row < kGrain; ++row) store(to + row * stride, load(registers[Register][row]));
}
template <int Register>
void amx_zero() {
  __builtin_memset(registers[Register], 0, sizeof registers[Register]);
}
template <int C, int A, int B>
void amx_add_products() {
  for (Index k = 0; k < kStepWords; ++k) {
    for (Index row = 0; row < kGrain; ++row) {
      const Vec a = splat_word(&registers[A][row][k]);
      store(registers[C][row], add_products(load(registers[C][row]), a, load(registers[B][k])));
    }
  }
}

struct TileRegisters {};

#endif

#ifndef IMPASTO_BYTES

// The upper 16 rows of a tile, and the lower ones too if `Both`.
template <bool Both, class Tile>
IMPASTO_NOINLINE void multiply_halves(Tile a, const float* b, Index depth, float* c, bool accumulate) {
  static_assert(Tile::kRowStep == kChunk && Tile::kStep == 1);
  float* const lower = c + kGrain * kPanel;
  accumulate ? amx_load<0>(c, kPanel) : amx_zero<0>();
  accumulate ? amx_load<1>(c + kLanes, kPanel) : amx_zero<1>();
  if constexpr (Both) {
    accumulate ? amx_load<2>(lower, kPanel) : amx_zero<2>();
    accumulate ? amx_load<3>(lower + kLanes, kPanel) : amx_zero<3>();
  }
  // These registers are not renamed, so each is loaded as late as can be, when the products that read it are done.
  for (Index chunk = 0; chunk < depth / kChunk; ++chunk, b += kChunk * kPanel) {
    amx_load<4, Tile::kStreams>(a.chunk(chunk), kChunk);
    amx_load<6>(b, kPanel);
    amx_add_products<0, 4, 6>();
    amx_load<7>(b + kLanes, kPanel);
    amx_add_products<1, 4, 7>();
    if constexpr (Both) {
      amx_load<5, Tile::kStreams>(a.chunk(chunk) + kGrain * kChunk, kChunk);
      amx_add_products<2, 5, 6>();
      amx_add_products<3, 5, 7>();
    }
  }
  amx_store<0>(c, kPanel);
  amx_store<1>(c + kLanes, kPanel);
  if constexpr (Both) {
    amx_store<2>(lower, kPanel);
    amx_store<3>(lower + kLanes, kPanel);
  }
}

// As in microkernel.h. Up to 15 rows are read past a's last, and their sums are dropped.
template <class Tile>
IMPASTO_NOINLINE void multiply(Index rows, Tile a, const float* b, Index depth, float* c, bool accumulate) {
  alignas(kLineBytes) float whole[kTileRows * kPanel];
  float* const sums = rows % kGrain ? whole : c;
  const std::size_t bytes = sizeof(float) * std::size_t(rows * kPanel);
  if (sums != c && accumulate) __builtin_memcpy(sums, c, bytes);
  (rows > kGrain ? multiply_halves<true, Tile> : multiply_halves<false, Tile>)(a, b, depth, sums, accumulate);
  if (sums != c) __builtin_memcpy(c, sums, bytes);
}

template <Index Rows, class Tile>
IMPASTO_INLINE void multiply_tile(Tile a, const float* b, Index depth, float* c, bool accumulate) {
  multiply(Rows, a, b, depth, c, accumulate);
}

#endif

}  // namespace
}  // namespace impasto
