// The one inner loop under linear layers, every convolution and attention, in floats of 32 or 16 bits.
#pragma once

#include "blocking.h"
#include "tiles.h"
#include "words.h"

#ifdef IMPASTO_AMX
#include "amx.h"
#endif

namespace impasto {
namespace {

#ifndef IMPASTO_AMX

// A task that calls `multiply` holds one of these. Only AMX has anything to set up.
struct TileRegisters {};

template <Index Rows, Index RowStep>
IMPASTO_INLINE void multiply_step(const float* a, const float* b, Vec (&sums)[Rows][kPanelVectors]) {
  Vec panel_row[kPanelVectors];
  IMPASTO_UNROLL
  for (Index v = 0; v < kPanelVectors; ++v) panel_row[v] = load(b + v * kLanes);
  IMPASTO_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    const Vec factor = splat_word(a + row * RowStep);
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) sums[row][v] = add_products(sums[row][v], factor, panel_row[v]);
  }
}

// Moves the sums to c, or adds them to it, and starts them again.
template <Index Rows>
IMPASTO_INLINE void flush(Vec (&sums)[Rows][kPanelVectors], float* c, bool add) {
  IMPASTO_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) {
      float* const to = c + row * kPanel + v * kLanes;
      store(to, add ? load(to) + widen_sums(sums[row][v]) : widen_sums(sums[row][v]));
      sums[row][v] = Vec{};
    }
  }
}

// `multiply`, below, inlined for a known count of rows.
template <Index Rows, class Tile>
IMPASTO_INLINE void multiply_tile(Tile a, const float* b, Index depth, float* c, bool accumulate) {
  if (kNarrowSums && !accumulate) __builtin_memset(c, 0, sizeof(float) * Rows * kPanel);
  const bool resumed = accumulate && !kNarrowSums;
  Vec sums[Rows][kPanelVectors];
  IMPASTO_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) sums[row][v] = resumed ? load(c + row * kPanel + v * kLanes) : Vec{};
  }
  const float* const end = b + depth * kPanel;
  bool ends_chunk = false;
  for (const float* const last = b + (depth & -kGroupSteps) * kPanel; b != last;
       b += kGroupSteps * kPanel, a.advance()) {
    IMPASTO_UNROLL
    for (Index k = 0; k < kGroupSteps; ++k) {
      multiply_step<Rows, Tile::kRowStep>(a.group() + k * Tile::kStep, b + k * kPanel, sums);
    }
    if (kNarrowSums && ends_chunk) flush(sums, c, true);
    ends_chunk = !ends_chunk;
  }
  for (Index k = 0; b != end; ++k, b += kPanel)
    multiply_step<Rows, Tile::kRowStep>(a.group() + k * Tile::kStep, b, sums);
  if (!kNarrowSums || depth % kChunk) flush(sums, c, kNarrowSums);
}

template <Index Rows, class Tile>
IMPASTO_NOINLINE void multiply_rows(Tile a, const float* b, Index depth, float* c, bool accumulate) {
  multiply_tile<Rows>(a, b, depth, c, accumulate);
}

// One tile: c[rows][kPanel] = a[rows][depth] * b[depth][kPanel], added to c if `accumulate`; rows <= kTileRows.
//
// Each element is summed in order of depth, starting from c, so no way of cutting a product into tiles or blocks
// changes a bit of the result. The caller picks `depth`, a multiple of kGrain words, to keep b in L1.
template <class Tile, Index Rows = kTileRows>
IMPASTO_INLINE void multiply(Index rows, Tile a, const float* b, Index depth, float* c, bool accumulate) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Tile, Rows - 1>(rows, a, b, depth, c, accumulate);
  }
  multiply_rows<Rows>(a, b, depth, c, accumulate);
}

#endif

}  // namespace
}  // namespace impasto
