// The direct and im2col convolutions. Both read the patch of input under a rectangle of outputs, so that the fused
// prologue runs once per pixel. Direct then multiplies straight out of the patch; im2col first copies it nine times.
#pragma once

#include "gemm.h"

namespace impasto {
namespace {

constexpr Index kPatchColumns = kGrain == 1 ? 48 : 64;  // outputs; whole tiles
constexpr Index kPatchChunks = kBlockChunks / 9;

// The input as [line][x % stride][x / stride][chunk of words], so that at any stride the inputs of neighbouring
// outputs lie one chunk apart, as a tile's rows must. The lines of all images follow each other, padding included,
// which lets a small picture share a block, and so its converted weights, with the next.
class Patch {
 public:
  // The most it can take: one output per image needs 3 lines of 2 x 2 slots.
  static constexpr Index kMaxFloats = 12 * kBlockPixels * kChunk * kPatchChunks;

  // `rows` counts output rows across images.
  Patch(const Conv& op, Range rows, Range columns, float* data)
      : op_(op),
        rows_(rows),
        columns_(columns),
        data_(data),
        image_lines_((op.output.height - 1) * op.stride + 3),
        phase_floats_((columns.size + 2 / op.stride) * kChunk),
        line_floats_(op.stride * phase_floats_),
        lines_{line_of(rows.begin), line_of(rows.end() - 1) + 3 - line_of(rows.begin)},
        chunk_floats_(lines_.size * line_floats_) {
    for (Index index = 0; index < kPatchChunks * 9; ++index) {
      offsets[index] = index / 9 * chunk_floats_ + index % 9 / 3 * line_floats_ + column_offset(index % 3);
    }
  }

  void list_pixels(PixelBlock& block) const {
    for (Index row = rows_.begin; row < rows_.end(); ++row) {
      for (Index x = columns_.begin; x < columns_.end(); ++x) {
        block.pixels[block.pixel_count++] = {row / op_.output.height, row * op_.output.width + x};
      }
    }
  }

  void read(Range chunks) {
    const Index left = columns_.begin * op_.stride - op_.pad, width = (columns_.size - 1) * op_.stride + 3;
    for (Index line = lines_.begin; line < lines_.end(); ++line) {
      const Index image = line / image_lines_, y = line % image_lines_ - op_.pad;
      float* to = data_ + (line - lines_.begin) * line_floats_;
      for (Index x = 0; x < width; ++x) {
        prefetch_chunks(op_.input, pixel_at(op_.input, op_.output, image, y + 1, left + x), in_channels(chunks));
        const Pixel pixel = pixel_at(op_.input, op_.output, image, y, left + x);
        read_words(op_.input, pixel, chunks, to + column_offset(x), chunk_floats_);
      }
    }
  }

  // The top left input of the block's n-th output.
  const float* corner(Index n) const {
    const Index line = line_of(rows_.begin + n / columns_.size) - lines_.begin;
    return data_ + line * line_floats_ + n % columns_.size * kChunk;
  }

  Index offsets[kPatchChunks * 9];  // from a corner to each chunk and tap, in the order of the packed weights

 private:
  Index line_of(Index row) const {
    return row / op_.output.height * image_lines_ + row % op_.output.height * op_.stride;
  }
  Index column_offset(Index x) const { return x % op_.stride * phase_floats_ + x / op_.stride * kChunk; }

  const Conv& op_;
  Range rows_, columns_;
  float* data_;
  Index image_lines_, phase_floats_, line_floats_;
  Range lines_;
  Index chunk_floats_;
};

class DirectRows {
 public:
  static constexpr Index kTaps = 9;

  DirectRows(const Conv& op, Range rows, Range columns, float* scratch) : patch_(op, rows, columns, scratch) {
    patch_.list_pixels(block);
    for (Index row = 0; row < rows.size; ++row) block.add_tiles(row * columns.size, columns.size);
    for (Index index = 0; index < block.tile_count; ++index) corners_[index] = patch_.corner(block.tiles[index].begin);
  }

  void read(Range chunks) { patch_.read(chunks); }
  IndirectTile tile(Index index) const { return {corners_[index], patch_.offsets}; }

  PixelBlock block;

 private:
  Patch patch_;
  const float* corners_[kBlockPixels];
};

class Im2colRows {
 public:
  static constexpr Index kTaps = 9;
  static_assert(Patch::kMaxFloats + round_up(kBlockPixels, kTileRows) * kBlockChunks * kChunk <= kRowsFloats);

  Im2colRows(const Conv& op, Range rows, Range columns, float* scratch)
      : patch_(op, rows, columns, scratch), packed_(scratch + Patch::kMaxFloats) {
    patch_.list_pixels(block);
    block.add_tiles(0, block.pixel_count);
  }

  void read(Range chunks) {
    patch_.read(chunks);
    tile_floats_ = chunks.size * kTaps * PackedTile::kChunkFloats;
    for (Index index = 0; index < block.tile_count; ++index) {
      for (Index row = 0; row < block.tiles[index].size; ++row) {
        const float* corner = patch_.corner(block.tiles[index].begin + row);
        float* to = packed_ + index * tile_floats_ + row * kChunk;
        for (Index chunk = 0; chunk < chunks.size * kTaps; ++chunk) {
          __builtin_memcpy(to + chunk * PackedTile::kChunkFloats, corner + patch_.offsets[chunk], kLineBytes);
        }
      }
    }
  }

  PackedTile tile(Index index) const { return {packed_ + index * tile_floats_}; }

  PixelBlock block;

 private:
  Patch patch_;
  float* packed_;
  Index tile_floats_ = 0;
};

template <class Rows>
void patch_conv(const Conv& op, ThreadPool& pool) {
  const Output& out = op.output;
  const TileSplit strips = TileSplit::at_most(out.width, kPatchColumns);
  const Index strip_width = strips[0].size, rows = out.images * out.height;
  // The strips are laid end to end, so a block of rows may finish one strip and start the next.
  const Work work{strips.parts * rows, panels_of(out), kBlockPixels / strip_width,
                  kBlockPanels,        kPixelCost / 2, kConvertCost / double(strip_width)};
  parallel_blocks(pool, work, [&](Range block, Range panels, float* scratch) {
    for (Index at = block.begin; at < block.end();) {
      const Range run{at % rows, min(block.end() - at, rows - at % rows)};
      Rows source(op, run, strips[at / rows], scratch);
      multiply_block(source, chunks_of(op.input), op.weights, out, panels, scratch);
      at += run.size;
    }
  });
}

}  // namespace
}  // namespace impasto
