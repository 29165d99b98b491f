// The ops that no product absorbed: activations, sums, joins, upsampling, repeats and applying a group norm.
#pragma once

#include "fused_io.h"

namespace impasto {
namespace {

void copy(const Copy& op, ThreadPool& pool) {
  const Index image_pixels = op.output.height * op.output.width, repeats = op.output.images / op.input.images;
  parallel_rows(pool, op.output.images * image_pixels, op.output.channels, [&](Range pixels, float*) {
    const Input in = op.input;  // copies that stores cannot alias
    const Output out = op.output;
    for (Index index = pixels.begin; index < pixels.end(); ++index) {
      const Pixel to{index / image_pixels, index};
      const Pixel from = pixel_at(in, out, to.image / repeats, index % image_pixels / out.width, index % out.width);
      for (Index channel = 0; channel < out.channels; channel += kLanes) {
        const Vec x = read(in, from, channel);
        const bool gated = out.activation == Activation::geglu;
        write(out, to, channel, gated ? x * gelu(read(in, from, out.channels + channel)) : activate(x, out.activation));
      }
    }
  });
}

// out = function(x, at, channel, left) for each vector of x, where `left` lanes remain of its row.
template <class Op, class Function>
void map_elements(const Op& op, ThreadPool& pool, Function function) {
  parallel_rows(pool, op.rows, op.channels, [&](Range rows, float*) {
    const Stored x{op.x, op.storage}, out{op.out, op.storage};
    const Index channels = op.channels;
    for (Index row = rows.begin; row < rows.end(); ++row) {
      for (Index channel = 0; channel < channels; channel += kLanes) {
        const Index at = row * channels + channel, left = channels - channel;
        store(out, at, function(load(x, at, left), at, channel, left), left);
      }
    }
  });
}

void rectify(const Rectify& op, ThreadPool& pool) {
  map_elements(op, pool, [op](Vec x, Index, Index channel, Index left) {
    return x > 0 ? x : x * (op.slopes ? load(op.slopes + channel, left) : splat(op.slope));
  });
}

void add_scaled(const AddScaled& op, ThreadPool& pool) {
  const Stored y{op.y, op.storage};
  const float factor = op.gain ? op.scale * *op.gain : op.scale;
  map_elements(op, pool, [=](Vec x, Index at, Index, Index left) { return x + load(y, at, left) * factor; });
}

}  // namespace
}  // namespace impasto
