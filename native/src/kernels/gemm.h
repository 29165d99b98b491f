// The blocked product under linear layers and the direct and im2col convolutions.
//
// A task is a block of pixels by some panels of weights. For each block of the depth it reads the pixels into L2, then
// widens one panel at a time into L1 and runs all its tiles over it. Sums wait in scratch between blocks, and after the
// last one each tile goes straight to the output.
#pragma once

#include "fused_io.h"
#include "microkernel.h"

namespace impasto {
namespace {

constexpr Index kBlockPixels = 240;  // by kBlockChunks: 300 KiB, in L2
constexpr Index kBlockChunks = 20;   // by a panel of 16: 20 KiB, in L1. Every width in the UNet is a multiple of it.
constexpr Index kWrittenRows = 3;    // activated in step; more would spill registers

// A thread's scratch: the rows, one widened panel, and the sums.
constexpr Index kPanelFloats = kBlockChunks * kChunk * kPanel;
constexpr Index kRowsFloats = kScratchFloats / 4;
constexpr Index kBlockPanels =
    (kScratchFloats - kPanelFloats - kRowsFloats - kWrittenRows * kPanel) / (kBlockPixels * kPanel);

// What it costs to read a pixel and to widen a panel, measured in products of one pixel by one panel.
constexpr double kPixelCost = 12.0 / kPanel, kWidenCost = 6;

// The output pixels of a task, and their division into tiles.
struct PixelBlock {
  void add_tiles(Index first, Index count) {
    const Split split = Split::at_most(count, kTileRows);
    for (Index part = 0; part < split.parts; ++part)
      tiles[tile_count++] = {first + split[part].begin, split[part].size};
  }

  Pixel pixels[kBlockPixels];
  Range tiles[kBlockPixels];
  Index pixel_count = 0, tile_count = 0;
};

IMPASTO_INLINE Index channels_per_panel(const Output& out) {
  return out.activation == Activation::geglu ? kPanel / 2 : kPanel;
}
IMPASTO_INLINE Index panels_of(const Output& out) { return divide_up(out.channels, channels_per_panel(out)); }

// Some chunks of the packed weights, counted over all panels.
struct WeightChunks {
  const void* data;
  Index bytes;
};

IMPASTO_INLINE WeightChunks weight_chunks(const PackedWeights& weights, Index first, Index count) {
  const Index chunk_bytes = kChunk * kPanel * (weights.storage == Storage::f32 ? 4 : 2);
  return {static_cast<const char*>(weights.data) + first * chunk_bytes, count * chunk_bytes};
}

// Widening here, once per block of pixels, costs far less than widening in the inner loop.
const float* widen(const PackedWeights& weights, Index first_chunk, Index chunks, float* to) {
  const void* from = weight_chunks(weights, first_chunk, chunks).data;
  if (weights.storage == Storage::f32) return static_cast<const float*>(from);
  with_elements({from, weights.storage}, [&](const auto* elements) {
#pragma GCC unroll 4
    for (Index at = 0; at < chunks * kChunk * kPanel; at += kLanes) store(to + at, load(elements + at));
  });
  return to;
}

// The last batch may run past the tile's rows. A second version of the loop for the rest might be rounded differently,
// and which rows are left over depends on the count of threads.
void write_tile(const Output& out, const Pixel* pixels, Index rows, Index first_channel, const float* sums) {
  using Rows = Batch<kWrittenRows>;
  const Index lanes = min(channels_per_panel(out), out.channels - first_channel);
  for (Index lane = 0; lane < lanes; lane += kLanes) {
    const Index channel = first_channel + lane, left = out.channels - channel;
    for (Index first = 0; first < rows; first += kWrittenRows) {
      const float* from = sums + first * kPanel + lane;
      Rows x = Rows::from(from, kPanel) + bias_at(out, channel, left);
      if (out.activation == Activation::geglu) {
        x = x * gelu(Rows::from(from + kPanel / 2, kPanel) + bias_at(out, out.channels + channel, left));
      } else {
        x = activate(x, out.activation);
      }
      IMPASTO_UNROLL
      for (Index row = 0; row < kWrittenRows; ++row) {
        if (first + row < rows) write(out, pixels[first + row], channel, x.members[row]);
      }
    }
  }
}

// `Rows` supplies the left operand: its `block`, `kTaps` chunks of depth per chunk of input, `read(chunks)` to bring
// some input chunks into the start of scratch, and `tile(index)` to point at them.
template <class Rows>
void multiply_block(Rows& rows, Index input_chunks, const PackedWeights& weights, const Output& out, Range panels,
                    float* scratch) {
  const PixelBlock& block = rows.block;
  float* const widened = scratch + kRowsFloats;
  const Split passes = Split::at_most(input_chunks, kBlockChunks / Rows::kTaps);
  const auto first_chunk = [&](Index panel, Index pass) {
    return (panel * input_chunks + passes[pass].begin) * Rows::kTaps;
  };

  for (Index pass = 0; pass < passes.parts; ++pass) {
    rows.read(passes[pass]);
    const Index chunks = passes[pass].size * Rows::kTaps;
    const bool last = pass + 1 == passes.parts;
    for (Index panel = panels.begin; panel < panels.end(); ++panel) {
      const float* b = widen(weights, first_chunk(panel, pass), chunks, widened);
      const Index slot = passes.parts > 1 ? panel - panels.begin : 0, channel = panel * channels_per_panel(out);
      float* const sums = widened + kPanelFloats + slot * block.pixel_count * kPanel;

      const Index following =
          panel + 1 < panels.end() ? first_chunk(panel + 1, pass) : first_chunk(panels.begin, last ? 0 : pass + 1);
      const WeightChunks next = weight_chunks(weights, following, chunks);
      Lookahead lookahead(next.data, next.bytes, block.tile_count);

      for (Index index = 0; index < block.tile_count; ++index) {
        const Range tile = block.tiles[index];
        float* const c = sums + tile.begin * kPanel;
        lookahead.step();
        if (pass > 0) Lookahead(c + tile.size * kPanel, kTileRows * kPanel * sizeof(float), 1).step();
        for (Index row = tile.begin; last && row < tile.end(); ++row)
          prefetch_panel(out, block.pixels[row].index, channel);
        multiply(tile.size, rows.tile(index), b, chunks * kChunk, c, pass > 0);
        if (last) write_tile(out, block.pixels + tile.begin, tile.size, channel, c);
      }
    }
  }
}

class LinearRows {
 public:
  static constexpr Index kTaps = 1;
  static_assert(round_up(kBlockPixels, kTileRows) * kBlockChunks * kChunk <= kRowsFloats);

  LinearRows(const Input& in, Range pixels, float* scratch) : in_(in), packed_(scratch) {
    for (Index pixel = pixels.begin; pixel < pixels.end(); ++pixel) {
      block.pixels[block.pixel_count++] = {pixel / (in.height * in.width), pixel};
    }
    block.add_tiles(0, pixels.size);
  }

  void read(Range chunks) {
    constexpr Index kRowsAhead = 2;
    tile_floats_ = chunks.size * PackedTile::kChunkFloats;
    for (Index index = 0; index < block.tile_count; ++index) {
      const Range tile = block.tiles[index];
      for (Index row = tile.begin; row < tile.end(); ++row) {
        if (row + kRowsAhead < block.pixel_count) prefetch_chunks(in_, block.pixels[row + kRowsAhead], chunks);
        float* to = packed_ + index * tile_floats_ + (row - tile.begin) * kChunk;
        read_chunks(in_, block.pixels[row], chunks, to, PackedTile::kChunkFloats);
      }
    }
  }

  PackedTile tile(Index index) const { return {packed_ + index * tile_floats_}; }

  PixelBlock block;

 private:
  const Input& in_;
  float* packed_;
  Index tile_floats_ = 0;
};

void linear(const Linear& op, ThreadPool& pool) {
  const Output& out = op.output;
  const Work work{
      out.images * out.height * out.width, panels_of(out), kBlockPixels, kBlockPanels, kPixelCost, kWidenCost};
  parallel_blocks(pool, work, [&](Range pixels, Range panels, float* scratch) {
    LinearRows rows(op.input, pixels, scratch);
    multiply_block(rows, chunks_of(op.input), op.weights, out, panels, scratch);
  });
}

}  // namespace
}  // namespace impasto
