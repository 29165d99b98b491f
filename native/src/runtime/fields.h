// Each command's fields, in the order in which a list holds them. backends/cpu/commands.py writes the same order.
//
// A new field of an op goes here and there, and in bounds.cpp if it is a pointer or a size. It has to come last in its
// command, and zero has to mean what the op did without it: stored bundles hold lists that lack it.
#pragma once

#include <iterator>
#include <tuple>
#include <type_traits>

#include "runtime/commands.h"

namespace impasto {

inline auto fields(Input& s) {
  return std::tie(s.x, s.tail, s.affine, s.images, s.height, s.width, s.x_channels, s.tail_channels, s.silu, s.upsample,
                  s.storage, s.skip);
}
inline auto fields(Output& s) {
  return std::tie(s.out, s.bias, s.image_bias, s.residual, s.images, s.height, s.width, s.channels, s.image_bias_stride,
                  s.activation, s.storage, s.gate, s.gate_stride);
}
inline auto fields(PackedWeights& s) { return std::tie(s.data, s.storage, s.blocks); }
inline auto fields(Rows& s) { return std::tie(s.data, s.image_stride, s.stride); }
inline auto fields(ScoreBias& s) {
  return std::tie(s.data, s.images_per_table, s.table_stride, s.head_stride, s.query_stride);
}

inline auto fields(Fill& s) { return std::tie(s.segment); }
inline auto fields(Await& s) { return std::tie(s.segment); }
inline auto fields(Spill& s) { return std::tie(s.data, s.bytes, s.position); }
inline auto fields(Restore& s) { return std::tie(s.data, s.bytes, s.position); }
inline auto fields(Linear& s) { return std::tie(s.input, s.weights, s.output, s.kernel); }
inline auto fields(Conv& s) { return std::tie(s.input, s.weights, s.output, s.stride, s.pad, s.kernel); }
inline auto fields(Pointwise& s) {
  return std::tie(s.x, s.tail, s.times, s.scale, s.shift, s.y, s.gate, s.out, s.affine, s.slopes, s.gain, s.images,
                  s.height, s.width, s.channels, s.x_width, s.x_channels, s.upsample, s.repeat, s.activation, s.slope,
                  s.factor, s.storage);
}
inline auto fields(GroupStats& s) {
  return std::tie(s.input, s.image_bias, s.image_bias_stride, s.gain, s.bias, s.groups, s.eps, s.partials, s.affine,
                  s.earlier, s.running);
}
inline auto fields(Norm& s) {
  return std::tie(s.x, s.scale, s.shift, s.gain, s.bias, s.out, s.images, s.tokens, s.heads, s.head_size, s.rms, s.eps,
                  s.storage);
}
inline auto fields(Rope& s) {
  return std::tie(s.x, s.rotations, s.out, s.images, s.tables, s.tokens, s.heads, s.head_size, s.halves, s.storage);
}
inline auto fields(Attention& s) {
  return std::tie(s.q, s.k, s.v, s.out, s.q_stride, s.k_stride, s.v_stride, s.images, s.queries, s.keys, s.heads,
                  s.key_heads, s.head_size, s.causal, s.divisor, s.bias, s.storage);
}
inline auto fields(Quantise& s) { return std::tie(s.packed, s.out, s.elements, s.taps, s.storage, s.blocks); }
inline auto fields(Hadamard& s) { return std::tie(s.x, s.out, s.runs, s.size, s.storage); }
inline auto fields(Emphasis& s) { return std::tie(s.x, s.out, s.images, s.pixels, s.channels, s.storage); }

// The largest word that stands for a value of each type.
constexpr Index largest(bool) { return 1; }
constexpr Index largest(Index) { return Index(~std::size_t{0} >> 2); }
constexpr Index largest(Storage) { return Index(Storage::bf16); }
constexpr Index largest(Blocks) { return Index(std::size(kBlockFormats)) - 1; }
constexpr Index largest(Activation) { return Index(Activation::tanh); }
constexpr Index largest(ConvKernel) { return Index(ConvKernel::int8); }
constexpr Index largest(LinearKernel) { return Index(LinearKernel::int8); }

// Calls visit(field) for each number and pointer of a struct, those of nested structs included.
template <class Field, class Visit>
void for_each_field(Field& field, Visit& visit) {
  if constexpr (std::is_class_v<Field>) {
    std::apply([&](auto&... members) { (for_each_field(members, visit), ...); }, fields(field));
  } else {
    visit(field);
  }
}

}  // namespace impasto
