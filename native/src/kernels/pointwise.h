// The work that no product absorbed: activations, sums, joins, upsampling, repeats and applying a group norm.
#pragma once

#include "fused_io.h"

namespace impasto {
namespace {

// One pixel of x and tail, as an Input of its own.
IMPASTO_INLINE Input source_of(const Pointwise& op, Index image, Index pixel) {
  const Index from = op.upsample ? pixel / op.width / 2 * op.x_width + pixel % op.width / 2 : pixel;
  const auto row = [&](const Rows& rows) { return row_of(rows, op.storage, image >> op.repeat, from).data; };
  const float* const affine = op.affine ? op.affine + image * 2 * op.channels : nullptr;
  return {row(op.x), row(op.tail), affine,    1, 1, 1, op.x_channels, op.channels - op.x_channels,
          false,     false,        op.storage};
}

void pointwise(const Pointwise& shared, ThreadPool& pool) {
  const Index pixels = shared.height * shared.width;
  parallel_rows(pool, shared.images * pixels, shared.channels, [&](Range rows, float*) {
    const Pointwise op = shared;  // a copy that stores cannot alias
    const float factor = op.gain ? op.factor * *op.gain : op.factor;
    const bool rectifies = op.slopes || op.slope != 1;
    for (Index index = rows.begin; index < rows.end(); ++index) {
      const Index image = index / pixels, pixel = index % pixels;
      const auto row = [&](const Rows& operand) { return row_of(operand, op.storage, image, pixel); };
      const Input source = source_of(op, image, pixel);
      const Stored times = row(op.times), scale = row(op.scale), shift = row(op.shift);
      const Stored y = row(op.y), gate = row(op.gate), out = row(op.out);
      const auto finish = [&](Index at, Vec x) __attribute__((always_inline)) {
        const Index left = op.channels - at;
        if (rectifies) x = x > 0 ? x : x * (op.slopes ? load(op.slopes + at, left) : splat(op.slope));
        if (times.data) x *= load(times, at, left);
        x = modulate(x, scale, shift, at, left);
        if (y.data) x += load(y, at, left) * (gate.data ? load(gate, at, left) * factor : splat(factor));
        store(out, at, x, left);
      };
      constexpr Index kBatch = 4;
      Index at = 0;
      for (; !op.affine && at + kBatch * kLanes <= op.x_channels; at += kBatch * kLanes) {
        Batch<kBatch> x;
        IMPASTO_UNROLL
        for (Index i = 0; i < kBatch; ++i) x.members[i] = load({source.x, op.storage}, at + i * kLanes);
        x = activate(x, op.activation);
        for (Index i = 0; i < kBatch; ++i) finish(at + i * kLanes, x.members[i]);
      }
      for (; at < op.channels; at += kLanes) finish(at, activate(read(source, {0, 0}, at), op.activation));
    }
  });
}

}  // namespace
}  // namespace impasto
