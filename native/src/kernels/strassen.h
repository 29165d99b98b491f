// A linear layer in seven eighths of the multiplications: one level of Strassen's method (1969) in Winograd's form
// (1971), where each sum of weights is one block away from the sum before it.
//
// The 2 x 2 blocks are neighbouring pixels, neighbouring panels and the two halves of a pass over the depth, so a
// result does not depend on where tasks begin. As in winograd.h, a task forms the seven sums of its inputs once per
// pass, and those of the weights one panel at a time, while widening them.
#pragma once

#include "gemm.h"

namespace impasto {
namespace {

class StrassenTask {
 public:
  static constexpr Index kProducts = 7;
  static constexpr Index kMaxRows = 132;  // pairs of pixels: whole tiles, and just over a power of two

  // Scratch: each product's rows, one panel, a pair of widened panels, and each product's sums for each pair of panels.
  static constexpr Index kInputStep = staggered(kMaxRows * kCachedChunks * kChunk);
  static constexpr Index kWidenedStep = Panels::widened_floats(2 * kCachedChunks);
  static constexpr Index kWidenedStart = kProducts * kInputStep + kPanelFloats;
  static constexpr Index kSumsStep = staggered(kMaxRows * kPanel), kSumsStart = kWidenedStart + 2 * kWidenedStep;
  static constexpr Index kMaxColumns = (kScratchFloats - kSumsStart) / (kProducts * kSumsStep);  // pairs of panels

  StrassenTask(const Linear& op, Range rows, float* scratch)
      : op_(op), tiles_(Split::at_most(rows.size, kTileRows)), count_(2 * rows.size), scratch_(scratch) {
    for (Index index = 0; index < count_; ++index) {
      const Index pixel = 2 * rows.begin + index;
      pixels_[index] = {pixel / (op.input.height * op.input.width), pixel};
    }
  }

  void run(Range columns) const {
    const Index all_chunks = chunks_of(op_.input);
    const Split passes = Split::at_most(all_chunks / 2, kCachedChunks);
    const auto chunks_in = [&](Index pass) { return Range{2 * passes[pass].begin, 2 * passes[pass].size}; };
    const Panels weights(op_.weights, all_chunks, 1);
    for (Index pass = 0; pass < passes.parts; ++pass) {
      const Range chunks = chunks_in(pass);
      const bool last = pass + 1 == passes.parts;
      read(chunks);
      for (Index column = columns.begin; column < columns.end(); ++column) {
        const bool wraps = column + 1 == columns.end();
        const auto next = [&](Index n) {
          return weights.lookahead(2 * (wraps ? columns.begin : column + 1) + n,
                                   wraps ? chunks_in(last ? 0 : pass + 1) : chunks, kProducts * tiles_.parts);
        };
        const auto panel = [&](Index n) {
          return weights.read(2 * column + n, chunks, scratch_ + kWidenedStart + n * kWidenedStep);
        };
        Lookahead ahead[] = {next(0), next(1)};
        const Index slot = passes.parts > 1 ? column - columns.begin : 0;
        float* const sums = scratch_ + kSumsStart + slot * kProducts * kSumsStep;
        multiply_column({panel(0), panel(1)}, ahead, chunks.size / 2, sums, pass > 0, last ? column : -1);
      }
    }
  }

 private:
  IMPASTO_NOINLINE void read(Range chunks) const {
    const Index half = chunks.size / 2;
    alignas(kLineBytes) float values[2][2 * kCachedChunks * kChunk];
    for (Index index = 0; index < tiles_.parts; ++index) {
      for (Index row = 0; row < tiles_[index].size; ++row) {
        for (Index n = 0; n < 2; ++n) {
          const Index pixel = 2 * (tiles_[index].begin + row) + n;
          if (pixel + 2 < count_) prefetch_chunks(op_.input, pixels_[pixel + 2], chunks);
          read_chunks(op_.input, pixels_[pixel], chunks, values[n], kChunk);
        }
        float* const to = scratch_ + index * half * PackedTile::kChunkFloats + row * kChunk;
        for (Index at = 0; at < half * kChunk; at += kLanes) {
          const Vec a11 = load(values[0] + at), a12 = load(values[0] + half * kChunk + at);
          const Vec a21 = load(values[1] + at), a22 = load(values[1] + half * kChunk + at);
          const Vec lower = a21 + a22, three = lower - a11;
          const Vec factors[kProducts] = {a12 - three, a21 - a11, a11, lower, three, a22, a12};
          IMPASTO_UNROLL
          for (Index product = 0; product < kProducts; ++product) {
            store(to + product * kInputStep + at / kChunk * PackedTile::kChunkFloats + at % kChunk, factors[product]);
          }
        }
      }
    }
  }

  // One product's sum of blocks of the weights: a block, less the sum before it in most cases.
  IMPASTO_NOINLINE static void combine(const Stored (&panels)[2], Index size, Index product, float* sum) {
    const Stored b11 = panels[0], b21 = b11 + size, b12 = panels[1], b22 = b12 + size;
    const Stored blocks[kProducts] = {b22, b12, b11, b12, b22, b21, b21};
    const void* const data = blocks[product].data;
    with_constant(b11.storage, [=](auto type) {
      const Stored block{data, type.value};
      if (product == 0 || product == 2 || product == 6) {
#pragma GCC unroll 4
        for (Index at = 0; at < size; at += kLanes) store(sum + at, load(block, at));
      } else {
#pragma GCC unroll 4
        for (Index at = 0; at < size; at += kLanes) store(sum + at, load(block, at) - load(sum + at));
      }
    });
  }

  // A pair of panels over one pass. After the last pass, `written` is the pair's index.
  void multiply_column(const Stored (&panels)[2], Lookahead (&ahead)[2], Index half, float* sums, bool accumulate,
                       Index written) const {
    const Index size = half * kChunk * kPanel, channels = channels_per_panel(op_.output);
    float* const b = scratch_ + kProducts * kInputStep;
    for (Index product = 0; product < kProducts; ++product) {
      combine(panels, size, product, b);
      const bool writes = written >= 0 && product + 1 == kProducts;
      for (Index index = 0; index < tiles_.parts; ++index) {
        const Range tile = tiles_[index];
        float* const c = sums + product * kSumsStep + tile.begin * kPanel;
        for (Lookahead& each : ahead) each.step();
        if (accumulate) Lookahead(c + tile.size * kPanel, kTileRows * kPanel * sizeof(float), 1).step();
        for (Index pixel = 2 * tile.begin; writes && pixel < 2 * tile.end(); ++pixel) {
          for (Index n = 0; n < 2; ++n) prefetch_panel(op_.output, pixels_[pixel].index, (2 * written + n) * channels);
        }
        const PackedTile a{scratch_ + product * kInputStep + index * half * PackedTile::kChunkFloats};
        multiply(tile.size, a, b, half * kChunk, c, accumulate);
        if (writes) write_tiles(tile, 2 * written * channels, sums + tile.begin * kPanel);
      }
    }
  }

  IMPASTO_NOINLINE void write_tiles(Range tile, Index first_channel, const float* sums) const {
    static_assert(2 * kTileRows % kWrittenRows == 0);
    alignas(kLineBytes) float results[2][2 * kTileRows * kPanel];
    for (Index at = 0; at < kTileRows * kPanel; at += kLanes) {
      Vec m[kProducts];
      IMPASTO_UNROLL
      for (Index product = 0; product < kProducts; ++product) m[product] = load(sums + product * kSumsStep + at);
      const Index upper = at + at / kPanel * kPanel, lower = upper + kPanel;
      const Vec shared = m[2] + m[4], shared_below = shared + m[1];
      store(results[0] + upper, m[2] + m[6]);
      store(results[1] + upper, shared + (m[3] + m[0]));
      store(results[0] + lower, shared_below + m[5]);
      store(results[1] + lower, shared_below + m[3]);
    }
    for (Index n = 0; n < 2; ++n) {
      const Index channel = first_channel + n * channels_per_panel(op_.output);
      write_tile(op_.output, pixels_ + 2 * tile.begin, 2 * tile.size, channel, results[n]);
    }
  }

  const Linear& op_;
  const Split tiles_;
  const Index count_;
  float* const scratch_;
  Pixel pixels_[2 * kMaxRows];
};

void strassen(const Linear& op, ThreadPool& pool) {
  const Index pixels = op.output.images * op.output.height * op.output.width, panels = panels_of(op.output);
  if (pixels % 2 || panels % 2 || chunks_of(op.input) % 2) return linear(op, pool);
  const Work work{pixels / 2, panels / 2, StrassenTask::kMaxRows, StrassenTask::kMaxColumns, kPixelCost, kConvertCost};
  parallel_blocks(pool, work,
                  [&](Range rows, Range columns, float* scratch) { StrassenTask(op, rows, scratch).run(columns); });
}

}  // namespace
}  // namespace impasto
