// Winograd convolution (Lavin and Gray, 2016) that stores no transformed filters and no whole transformed image.
//
// An m x m square of outputs costs n x n products per pair of channels, n = m + 2, one for each "frequency". A task
// takes a run of squares. For each block of input channels it transforms those squares once, and then for each panel:
// transforms the filters, one row of frequencies at a time; multiplies; and transforms the products into the output.
// That last transform is linear, so the blocks of channels are summed in the output itself, or in scratch if the
// output has only 16 bits. The arithmetic is always float32: the transforms would magnify a coarser rounding.
#pragma once

#include "gemm.h"
#include "winograd_transforms.h"

namespace impasto {
namespace {

// Whether every square's inputs run a, b, b, c, c, d both ways. An odd side ends in half a pair.
bool reads_pairs(const Conv& op) {
  return op.input.upsample && op.pad == 1 && op.output.height % 2 == 0 && op.output.width % 2 == 0;
}

// The most output channels of a task that carries its sums in scratch. More would leave room for too few squares.
constexpr Index kCarriedChannels = 320;

template <class Points>
class WinogradTask {
  using F = Transforms<Points>;
  static constexpr Index m = F::kOutputs, n = F::kInputs;

 public:
  static constexpr Index kMaxSquares = 240;

  static Index squares_of(const Output& out) { return out.images * divide_up(out.height, m) * divide_up(out.width, m); }

  // The most squares whose scratch fits, with this many chunks of channels at a time and this many carried panels.
  static Index max_squares(Index chunks, Index carried) {
    Index squares = kMaxSquares;
    while (Layout(squares, chunks, carried).end > kScratchFloats) squares -= kTileRows;
    return squares;
  }

  WinogradTask(const Conv& op, Range squares, Index max_chunks, Index carried, float* scratch)
      : op_(op),
        count_(squares.size),
        tiles_(Split::at_most(squares.size, kTileRows)),
        skipped_(reads_pairs(op) ? F::kVanishing : -1),
        carries_(carried > 0),
        layout_(squares.size, max_chunks, carried),
        scratch_(scratch) {
    const Index across = divide_up(op.output.width, m), down = divide_up(op.output.height, m);
    for (Index index = 0; index < count_; ++index) {
      const Index square = squares.begin + index;
      squares_[index] = {square / across / down, square / across % down * m, square % across * m};
    }
  }

  void run(const Split& passes, Range panels) {
    const Panels weights(op_.weights, chunks_of(op_.input), 9);
    const Index used = skipped_ < 0 ? n : n - 1, steps = used * used * tiles_.parts;
    for (Index pass = 0; pass < passes.parts; ++pass) {
      const Range chunks = passes[pass];
      transform_inputs(chunks);
      for (Index panel = panels.begin; panel < panels.end(); ++panel) {
        const Lookahead next = panel + 1 < panels.end()
                                   ? weights.lookahead(panel + 1, chunks, steps)
                                   : weights.lookahead(panels.begin, passes[(pass + 1) % passes.parts], steps);
        multiply_panel(weights.read(panel, chunks, scratch_ + layout_.widened), chunks.size, next, steps,
                       panel * kPanel);
        float* const carried = scratch_ + layout_.carried + (panel - panels.begin) * count_ * m * m * kPanel * carries_;
        transform_outputs(panel * kPanel, carried, pass == 0, pass + 1 == passes.parts);
      }
    }
  }

 private:
  struct Square {
    Index image, y, x;
  };

  // Scratch, in floats: six arrays, and the distance between the frequencies, or pixels, of each.
  struct Layout {
    Layout(Index squares, Index chunks, Index carried_panels)
        : window_step(staggered(chunks * kChunk)),
          filter_step(staggered(chunks * kChunk * kPanel)),
          product_step(staggered(squares * kPanel)),
          input_step(staggered(divide_up(squares, kTileRows) * chunks * PackedTile::kChunkFloats)),
          widened(n * n * window_step),
          filters(widened + Panels::widened_floats(9 * chunks)),
          products(filters + n * filter_step),
          inputs(products + n * n * product_step),
          carried(inputs + n * n * input_step),
          end(carried + carried_panels * squares * m * m * kPanel) {}

    Index window_step, filter_step, product_step, input_step;
    Index widened, filters, products, inputs, carried, end;  // the window comes first
  };

  Pixel input_pixel(const Square& square, Index row, Index column) const {
    return pixel_at(op_.input, op_.output, square.image, square.y + row - op_.pad, square.x + column - op_.pad);
  }

  Index corner(const Square& square) const {
    return (square.image * op_.output.height + square.y) * op_.output.width + square.x;
  }

  IMPASTO_INLINE void prefetch_outputs(const Square& square, Index y, Index first_channel) const {
    const Index first = corner(square) + y * op_.output.width;
    IMPASTO_UNROLL
    for (Index x = 0; x < m; ++x) prefetch_panel(op_.output, first + x, first_channel);
  }

  // The window holds a square's n x n inputs after the prologue and the vertical transform, as a ring of columns: the
  // next square to the right keeps two of them.
  void transform_inputs(Range chunks) {
    const Index column_floats = n * layout_.window_step;
    Index ring = 0;
    for (Index tile = 0; tile < tiles_.parts; ++tile) {
      for (Index row = 0; row < tiles_[tile].size; ++row) {
        const Index index = tiles_[tile].begin + row;
        const Square& square = squares_[index];
        ring = (ring + m) % n;
        float* columns[n];
        for (Index column = 0; column < n; ++column) columns[column] = scratch_ + (ring + column) % n * column_floats;
        for (Index column = index > 0 && square.x > 0 ? 2 : 0; column < n; ++column) {
          read_column(square, column, chunks, columns[column]);
        }
        const Index at = tile * chunks.size * PackedTile::kChunkFloats + row * kChunk;
        transform_rows(columns, chunks.size, scratch_ + layout_.inputs + at);
      }
    }
  }

  IMPASTO_NOINLINE void read_column(const Square& square, Index column, Range chunks, float* to) const {
    const Index step = layout_.window_step;
    for (Index row = 0; row < n; ++row) {
      prefetch_chunks(op_.input, input_pixel(square, row, column + 2), chunks);
      read_chunks(op_.input, input_pixel(square, row, column), chunks, to + row * step, kChunk);
    }
    for (Index at = 0; at < chunks.size * kChunk; at += kLanes) {
      Vec d[n], v[n];
      IMPASTO_UNROLL
      for (Index row = 0; row < n; ++row) d[row] = load(to + row * step + at);
      F::input(d, v);
      IMPASTO_UNROLL
      for (Index row = 0; row < n; ++row) store(to + row * step + at, v[row]);
    }
  }

  IMPASTO_NOINLINE void transform_rows(float* const (&columns)[n], Index chunks, float* inputs) const {
    const Index step = layout_.input_step;
    for (Index row = 0; row < n; ++row) {
      if (row == skipped_) continue;
      for (Index chunk = 0; chunk < chunks; ++chunk) {
        const Index from = row * layout_.window_step + chunk * kChunk;
        float* to = inputs + row * n * step + chunk * PackedTile::kChunkFloats;
        IMPASTO_UNROLL
        for (Index lane = 0; lane < kChunk; lane += kLanes) {
          Vec d[n], v[n];
          IMPASTO_UNROLL
          for (Index column = 0; column < n; ++column) d[column] = load(columns[column] + from + lane);
          F::input(d, v);
          IMPASTO_UNROLL
          for (Index column = 0; column < n; ++column) store(to + column * step + lane, v[column]);
        }
      }
    }
  }

  // One row of frequencies of a panel's filters: n widened panels.
  template <Storage Type>
  IMPASTO_NOINLINE void transform_filters(const void* weights, Index chunks, Index row) const {
    constexpr Index kTap = kChunk * kPanel;
    const Index step = layout_.filter_step;
    const auto transform = [&](auto vertical) {
      for (Index chunk = 0; chunk < chunks; ++chunk) {
        const Stored from = Stored{weights, Type} + chunk * 9 * kTap;
        float* to = scratch_ + layout_.filters + chunk * kTap;
        for (Index at = 0; at < kTap; at += kLanes) {
          const Vec g[3] = {vertical(from + at), vertical(from + kTap + at), vertical(from + 2 * kTap + at)};
          Vec u[n];
          F::filter(g, u);
          IMPASTO_UNROLL
          for (Index column = 0; column < n; ++column) store(to + column * step + at, u[column]);
        }
      }
    };
    if (row == 0 || row == n - 1) {
      const Index tap = row == 0 ? 0 : 6 * kTap;
      transform([tap](Stored top) { return load(top, tap); });
    } else {
      const float p = F::point(row);
      transform([p](Stored top) { return load(top, 0) + p * (load(top, 3 * kTap) + p * load(top, 6 * kTap)); });
    }
  }

  void multiply_panel(Stored weights, Index chunks, Lookahead lookahead, Index steps, Index first_channel) const {
    const Index lines_per_step = divide_up(count_ * m, steps);
    Index line = 0;
    for (Index row = 0; row < n; ++row) {
      if (row == skipped_) continue;
      with_constant(weights.storage, [&](auto type) { transform_filters<type.value>(weights.data, chunks, row); });
      for (Index column = 0; column < n; ++column) {
        if (column == skipped_) continue;
        const float* a = scratch_ + layout_.inputs + (row * n + column) * layout_.input_step;
        const float* b = scratch_ + layout_.filters + column * layout_.filter_step;
        float* c = scratch_ + layout_.products + (row * n + column) * layout_.product_step;
        for (Index index = 0; index < tiles_.parts; ++index, a += chunks * PackedTile::kChunkFloats) {
          const Range tile = tiles_[index];
          lookahead.step();
          for (const Index end = min(line + lines_per_step, count_ * m); line < end; ++line) {
            prefetch_outputs(squares_[line / m], line % m, first_channel);
          }
          multiply(tile.size, PackedTile{a}, b, chunks * kChunk, c + tile.begin * kPanel, false);
        }
      }
    }
  }

  IMPASTO_NOINLINE void transform_outputs(Index first_channel, float* carried, bool first_pass, bool last_pass) const {
    Output out = op_.output;
    const bool from_scratch = carries_ && !first_pass, to_scratch = carries_ && !last_pass;
    if (!first_pass) {
      out.bias = nullptr;
      out.image_bias = nullptr;
      out.residual = carries_ ? nullptr : out.out;
    }
    for (Index index = 0; index < count_; ++index) {
      const Square& square = squares_[index];
      for (Index lane = 0; lane < min(kPanel, out.channels - first_channel); lane += kLanes) {
        const Index channel = first_channel + lane, left = out.channels - channel;
        const Vec bias = bias_at(out, channel, left) + image_bias_at(out, square.image, channel);
        Vec half_done[m][n];
        transform_columns(scratch_ + layout_.products + index * kPanel + lane, half_done);
        const Index height = min(m, out.height - square.y), width = min(m, out.width - square.x);
        for (Index y = 0; y < height; ++y) {
          Vec results[m];
          F::output(half_done[y], results);
          const Index at = (corner(square) + y * out.width) * out.channels + channel;
          float* const sums = carried + (carries_ ? (index * m + y) * m * kPanel + lane : 0);
          IMPASTO_UNROLL
          for (Index x = 0; x < m; ++x) {
            if (x >= width) break;
            Vec result = results[x] + bias;
            if (out.residual) result += load({out.residual, out.storage}, at + x * out.channels, left);
            if (from_scratch) result += load(sums + x * kPanel);
            to_scratch ? store(sums + x * kPanel, result)
                       : store({out.out, out.storage}, at + x * out.channels, result, left);
          }
        }
      }
    }
  }

  IMPASTO_INLINE void transform_columns(const float* products, Vec (&half_done)[m][n]) const {
    for (Index column = 0; column < n; ++column) {
      Vec sums[n], results[m] = {};
      if (column != skipped_) {
        IMPASTO_UNROLL
        for (Index row = 0; row < n; ++row) {
          const bool vanishes = row == F::kVanishing && row == skipped_;
          sums[row] = vanishes ? Vec{} : load(products + (row * n + column) * layout_.product_step);
        }
        F::output(sums, results);
      }
      IMPASTO_UNROLL
      for (Index y = 0; y < m; ++y) half_done[y][column] = results[y];
    }
  }

  const Conv& op_;
  const Index count_;
  const Split tiles_;
  const Index skipped_;  // the row and column of frequencies that are known to be zero, or -1
  const bool carries_;
  const Layout layout_;
  float* const scratch_;
  Square squares_[kMaxSquares];
};

template <class Points>
void winograd_with(const Conv& op, ThreadPool& pool) {
  using Task = WinogradTask<Points>;
  // The passes change the rounding, so they depend on the op alone. Each goes over the output: a large one has fewer.
  const Split passes = Split::at_most(chunks_of(op.input), op.output.width <= 64 ? kCachedChunks : kBlockChunks);
  const Index chunks = passes[0].size, panels = panels_of(op.output);
  const bool carries = passes.parts > 1 && op.output.storage != Storage::f32;
  const Index carried = carries ? Split::at_most(panels, kCarriedChannels / kPanel)[0].size : 0;
  // Transforming a square costs what multiplying it into 14 channels does, and a panel's filters as much as 4 squares.
  const Work work{Task::squares_of(op.output), panels,        Task::max_squares(chunks, carried),
                  carries ? carried : panels,  14.0 / kPanel, 4};
  parallel_blocks(pool, work, [&](Range squares, Range some_panels, float* scratch) {
    Task(op, squares, chunks, carried, scratch).run(passes, some_panels);
  });
}

void winograd(const Conv& op, ThreadPool& pool) {
  if (op.kernel == ConvKernel::winograd2) return winograd_with<Points2>(op, pool);
  if (op.kernel == ConvKernel::winograd6) return winograd_with<Points6>(op, pool);
  reads_pairs(op) ? winograd_with<Points4WithOne>(op, pool) : winograd_with<Points4>(op, pool);
}

}  // namespace
}  // namespace impasto
