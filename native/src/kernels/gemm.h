// The blocked product under linear layers and the direct and im2col convolutions.
//
// A task is a block of pixels by some panels of weights. For each block of the depth it reads the pixels into L2, then
// converts one panel at a time into L1 and runs all its tiles over it. Sums wait in scratch between blocks, and after
// the last one each tile goes straight to the output.
#pragma once

#ifdef IMPASTO_BYTES
#include "byte_operands.h"
#else
#include "operands.h"
#endif

namespace impasto {
namespace {

// By kBlockChunks: about 300 KiB, in L2. Bytes, and AMX all the more, have more to gain from each converted panel.
constexpr Index kBlockPixels = kGrain == 1 && kBlockChunks == 20 ? 240 : kGrain < 16 ? 384 : 512;
constexpr Index kWrittenRows = kGrain == kTileRows ? 4 : 3;  // activated in step; more would spill registers

// A thread's scratch: the rows, one widened panel, one converted panel, and the sums.
constexpr Index kPanelFloats = kBlockChunks * kChunk * kPanel;
constexpr Index kWidenedFloats = Panels::widened_floats(kBlockChunks * kPerWord);
constexpr Index kRowsFloats = kGrain == 1 ? kScratchFloats / 4 : 48 * kChunk * kBlockPixels;
constexpr Index kBlockPanels =
    (kScratchFloats - kWidenedFloats - kPanelFloats - kRowsFloats - kWrittenRows * kPanel) / (kBlockPixels * kPanel);

// What it costs to read a pixel and to convert a panel, in products of one pixel by one panel. AMX's are estimates.
#if defined(IMPASTO_AMX)
constexpr double kPixelCost = 4, kConvertCost = 48;
#elif defined(IMPASTO_BYTES)
constexpr double kPixelCost = 32.0 / kPanel, kConvertCost = 12;
#else
constexpr double kPixelCost = 12.0 / kPanel, kConvertCost = 6;
#endif

// The output pixels of a task, and their division into tiles.
struct PixelBlock {
  void add_tiles(Index first, Index count) {
    const TileSplit split = TileSplit::at_most(count, kTileRows);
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

// A chunk of words holds kPerWord neighbouring chunks of channels. These are the channels' chunks.
IMPASTO_INLINE Range in_channels(Range words) { return {words.begin * kPerWord, words.size * kPerWord}; }

// The last batch may run past the tile's rows. A second version of the loop for the rest might be rounded differently,
// and which rows are left over depends on the count of threads.
void write_tile(const Output& output, const Pixel* pixels, Index rows, Index first_channel, const float* sums) {
  const Output out = output;  // a copy that stores cannot alias
  using Rows = Batch<kWrittenRows>;
  const Index lanes = min(channels_per_panel(out), out.channels - first_channel);
  const bool plain = out.activation == Activation::none && !out.image_bias && !out.gate;
  for (Index lane = 0; lane < lanes; lane += kLanes) {
    const Index channel = first_channel + lane, left = out.channels - channel;
    const Vec bias = bias_at(out, channel, left);
    // Most layers need only this, in a third of the instructions.
    if (plain && left >= kLanes) {
      with_constant(out.storage, [&](auto type) {
        for (Index row = 0; row < rows; ++row) {
          const Index at = pixels[row].index * out.channels + channel;
          const Vec x = load(sums + row * kPanel + lane) + bias;
          store({out.out, type.value}, at, out.residual ? x + load({out.residual, type.value}, at) : x);
        }
      });
      continue;
    }
    for (Index first = 0; first < rows; first += kWrittenRows) {
      const float* from = sums + first * kPanel + lane;
      Rows x = Rows::from(from, kPanel) + bias;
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
// some chunks of words into the start of scratch, and `tile(index)` to point at them.
template <class Rows>
void multiply_block(Rows& rows, Index input_chunks, const PackedWeights& packed, const Output& out, Range panels,
                    float* scratch) {
  const PixelBlock& block = rows.block;
  [[maybe_unused]] const TileRegisters held;
  float *const widened = scratch + kRowsFloats, *const converted = widened + kWidenedFloats;
  const Index slot_rows = kGrain == 1 ? block.pixel_count : round_up(block.pixel_count, kTileRows);  // whole tiles
  const Panels weights(packed, input_chunks, Rows::kTaps);
  const Split passes = Split::at_most(divide_up(input_chunks, kPerWord), kBlockChunks / Rows::kTaps);
  const auto chunks_in = [&](Index pass) {
    const Range wanted = in_channels(passes[pass]);
    return Range{wanted.begin, min(wanted.size, input_chunks - wanted.begin)};
  };

  for (Index pass = 0; pass < passes.parts; ++pass) {
    rows.read(passes[pass]);
    const Range chunks = chunks_in(pass);
    const Index depth = passes[pass].size * Rows::kTaps * kChunk;
    const bool last = pass + 1 == passes.parts;
    for (Index panel = panels.begin; panel < panels.end(); ++panel) {
      const float* b = convert(weights, panel, chunks, Rows::kTaps, widened, converted);
      const Index slot = passes.parts > 1 ? panel - panels.begin : 0, channel = panel * channels_per_panel(out);
      float* const sums = converted + kPanelFloats + slot * slot_rows * kPanel;

      Lookahead lookahead = panel + 1 < panels.end()
                                ? weights.lookahead(panel + 1, chunks, block.tile_count)
                                : weights.lookahead(panels.begin, chunks_in(last ? 0 : pass + 1), block.tile_count);

      for (Index index = 0; index < block.tile_count; ++index) {
        const Range tile = block.tiles[index];
        float* const c = sums + tile.begin * kPanel;
        lookahead.step();
        if (pass > 0) Lookahead(c + tile.size * kPanel, kTileRows * kPanel * sizeof(float), 1).step();
        for (Index row = tile.begin; last && row < tile.end(); ++row)
          prefetch_panel(out, block.pixels[row].index, channel);
        multiply(tile.size, rows.tile(index), b, depth, c, pass > 0);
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
        if (row + kRowsAhead < block.pixel_count)
          prefetch_chunks(in_, block.pixels[row + kRowsAhead], in_channels(chunks));
        float* to = packed_ + index * tile_floats_ + (row - tile.begin) * kChunk;
        read_words(in_, block.pixels[row], chunks, to, PackedTile::kChunkFloats);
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
  const Index pixels = out.images * out.height * out.width;
  const Work work{divide_up(pixels, kGrain), panels_of(out), kBlockPixels / kGrain, kBlockPanels, kPixelCost,
                  kConvertCost / kGrain};
  parallel_blocks(pool, work, [&](Range grains, Range panels, float* scratch) {
    const Index first = grains.begin * kGrain;
    LinearRows rows(op.input, {first, min(grains.size * kGrain, pixels - first)}, scratch);
    multiply_block(rows, chunks_of(op.input), op.weights, out, panels, scratch);
  });
}

}  // namespace
}  // namespace impasto
