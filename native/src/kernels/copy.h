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

}  // namespace
}  // namespace impasto
