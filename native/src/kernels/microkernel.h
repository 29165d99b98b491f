// The one inner loop under linear layers, every convolution and attention.
#pragma once

#include "blocking.h"
#include "words.h"

#ifdef IMPASTO_AMX
#include "amx.h"
#endif

namespace impasto {
namespace {

// The left operand is read a word at a time, so it needs no transposing and may lie in several ways. Each gives the
// start of a chunk of kChunk steps along the depth, and the distances between rows and between steps.

// [chunk][row][kChunk]: written with whole vectors, read as one forward stream.
struct PackedTile {
  static constexpr Index kChunkFloats = kTileRows * kChunk, kRowStep = kChunk;
  static constexpr bool kStreams = true;
  const float* chunk(Index index) const { return data + index * kChunkFloats; }
  static constexpr Index step() { return 1; }
  const float* data;
};

// A PackedTile that is known to be near, so that prefetching would only cost.
struct CachedTile : PackedTile {
  static constexpr bool kStreams = false;
};

// As PackedTile, but each chunk lies where a table says.
struct IndirectTile {
  static constexpr Index kRowStep = kChunk;
  static constexpr bool kStreams = false;
  const float* chunk(Index index) const { return data + offsets[index]; }
  static constexpr Index step() { return 1; }
  const float* data;
  const Index* offsets;
};

// Neighbouring columns of a row-major matrix.
struct TransposedTile {
  static constexpr Index kRowStep = 1;
  static constexpr bool kStreams = false;
  const float* chunk(Index index) const { return data + index * kChunk * stride; }
  Index step() const { return stride; }
  const float* data;
  Index stride;
};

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

template <Index Rows, class Tile>
IMPASTO_NOINLINE void multiply_rows(Tile a, const float* b, Index depth, float* c, bool accumulate) {
  constexpr Index kStreamAhead = 2048;  // bytes: covers the latency of L3
  if (kNarrowSums && !accumulate) __builtin_memset(c, 0, sizeof(float) * Rows * kPanel);
  const bool resumed = accumulate && !kNarrowSums;
  Vec sums[Rows][kPanelVectors];
  IMPASTO_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    IMPASTO_UNROLL
    for (Index v = 0; v < kPanelVectors; ++v) sums[row][v] = resumed ? load(c + row * kPanel + v * kLanes) : Vec{};
  }
  Index chunk = 0;
  for (; depth >= kChunk; depth -= kChunk, ++chunk) {
    const float* from = a.chunk(chunk);
    if constexpr (Tile::kStreams) {
      IMPASTO_UNROLL
      for (Index row = 0; row < kTileRows; ++row) prefetch(from, kStreamAhead + row * kLineBytes);
    }
#pragma GCC unroll 4
    for (Index k = 0; k < kChunk; ++k, b += kPanel) multiply_step<Rows, Tile::kRowStep>(from + k * a.step(), b, sums);
    if constexpr (kNarrowSums) flush(sums, c, true);
  }
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, b += kPanel) {
    multiply_step<Rows, Tile::kRowStep>(a.chunk(chunk) + k * a.step(), b, sums);
  }
  if (!kNarrowSums || depth > 0) flush(sums, c, kNarrowSums);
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
