// The one inner loop under linear layers, every convolution and attention.
#pragma once

#include "blocking.h"
#include "words.h"

#ifdef IMPASTO_AMX
#include "amx.h"
#endif

namespace impasto {
namespace {

// A core that also runs another thread is bound by the count of instructions, so the loop over the depth is unrolled
// this far and keeps only two pointers. Unrolling a whole chunk measures slower, and so does prefetching the rows.
constexpr Index kGroupSteps = kChunk / 2;

// The left operand is read a word at a time, so it needs no transposing and may lie in several ways. Each gives the
// distances between rows and between steps, and walks along the depth a group of steps at a time. AMX takes chunks.

// [chunk][row][kChunk]: written with whole vectors, read as one forward stream.
struct PackedTile {
  static constexpr Index kChunkFloats = kTileRows * kChunk, kRowStep = kChunk, kStep = 1;
  static constexpr bool kStreams = true;
  const float* chunk(Index index) const { return data + index * kChunkFloats; }
  const float* group() const { return data; }
  void advance() {
    data += hop;
    hop ^= kGroupSteps ^ (kChunkFloats - kGroupSteps);
  }
  const float* data;
  Index hop = kGroupSteps;
};

// A PackedTile that is about to be read again, so that AMX should leave it in L1.
struct CachedTile : PackedTile {
  static constexpr bool kStreams = false;
};

// As PackedTile, but each chunk lies where a table says.
struct IndirectTile {
  static constexpr Index kRowStep = kChunk, kStep = 1;
  static constexpr bool kStreams = false;
  const float* chunk(Index index) const { return data + offsets[index]; }
  const float* group() const { return data + offsets[groups / 2] + groups % 2 * kGroupSteps; }
  void advance() { ++groups; }
  const float* data;
  const Index* offsets;
  std::size_t groups = 0;
};

// [step][row]
struct TransposedTile {
  static constexpr Index kRowStep = 1, kStep = kTileRows;
  const float* group() const { return data; }
  void advance() { data += kGroupSteps * kStep; }
  const float* data;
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
