// How the rows of a product's tile lie in memory.
#pragma once

#include "simd.h"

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

}  // namespace
}  // namespace impasto
