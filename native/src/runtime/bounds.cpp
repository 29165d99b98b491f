#include "runtime/bounds.h"

#include <algorithm>
#include <initializer_list>

#include "packing.h"

namespace impasto {
namespace {

// Counts of elements are doubles, which cannot overflow, and are exact far beyond the size of any buffer.
using Count = double;

// With these, no product of sizes that a kernel or `packed_bytes` forms before touching memory can overflow.
constexpr Index kMaxSize = (Index{1} << 30) - 1, kMaxChannels = Index{1} << 24;

void require(bool holds, const char* what) {
  if (!holds) throw CommandError(what);
}

Count product(std::initializer_list<Index> sizes) {
  Count count = 1;
  for (const Index size : sizes) {
    require(size >= 1 && size <= kMaxSize, "a size is zero or too large");
    count *= Count(size);
  }
  return count;
}

// From the first element of `rows` rows to the last.
Count span(Count rows, Index stride, Count width) { return (rows - 1) * Count(stride) + width; }

Index item_bytes(Storage storage) { return storage == Storage::f32 ? 4 : 2; }

class Checker {
 public:
  Checker(std::vector<Reach>& unchecked, const ListLimits& limits) : unchecked_(unchecked), limits_(limits) {}

  void operator()(const Fill& fill) { require(fill.segment < limits_.segments, "there is no such segment"); }
  void operator()(const Await& await) { (*this)(Fill{await.segment}); }
  void operator()(const Spill& spill) { transfer(spill); }
  void operator()(const Restore& restore) { transfer(restore); }

  void operator()(const Linear& op) {
    multiplication(op.input, op.weights, op.output, 1);
    require(product({op.input.height, op.input.width}) == product({op.output.height, op.output.width}),
            "the input and the output differ in their pixels");
    require(!op.input.upsample && !op.input.skip, "a linear layer cannot resample");
  }

  void operator()(const Conv& op) {
    multiplication(op.input, op.weights, op.output, 9);
    const bool plain = op.kernel < ConvKernel::winograd2 || op.kernel > ConvKernel::winograd6;
    require((op.stride == 1 || (op.stride == 2 && plain)) && op.pad <= 1, "the kernel takes no such stride or padding");
    require(op.output.activation == Activation::none && !op.output.gate, "a convolution takes no activation or gate");
    require(op.input.skip <= 2, "a band has too many rows above it");
    require(!op.input.upsample || (op.output.width <= 2 * op.input.width && op.input.skip % 2 == 0),
            "the output is not the input upsampled");
  }

  void operator()(const Pointwise& op) {
    const Count pixels = product({op.height, op.width}), channels = product({op.channels});
    const Count images = product({op.images}), x_images = Count(((op.images - 1) >> op.repeat) + 1);
    const Count x_pixels = op.upsample ? product({(op.height + 1) / 2, op.x_width}) : pixels;
    require(!op.upsample || op.width <= 2 * op.x_width, "the output is not the input upsampled");
    require(op.x_channels <= op.channels && !op.tail.data == (op.x_channels == op.channels), "the channels disagree");
    require(op.activation != Activation::geglu, "only a linear layer takes geglu");
    require(op.x.data && op.out.data, "an operand is missing");
    require((pixels == 1 || op.out.stride >= op.channels) &&
                (images == 1 || Count(op.out.image_stride) >= span(pixels, op.out.stride, channels)),
            "the output's rows overlap");
    rows(op.x, x_images, x_pixels, product({op.x_channels}), op.storage);
    rows(op.tail, x_images, x_pixels, Count(op.channels - op.x_channels), op.storage);
    for (const Rows* each : {&op.times, &op.scale, &op.shift, &op.y, &op.gate, &op.out}) {
      rows(*each, images, pixels, channels, op.storage);
    }
    optional(op.affine, images * 2 * channels, 4);
    optional(op.slopes, channels, 4);
    optional(op.gain, 1, 4);
  }

  void operator()(const GroupStats& op) {
    const Index channels = input(op.input);
    const Count groups = product({op.input.images, op.groups});
    require(channels <= kMaxNormChannels && channels % op.groups == 0, "the channels do not suit a group norm");
    optional(op.image_bias, span(Count(op.input.images), op.image_bias_stride, Count(channels)),
             item_bytes(op.input.storage));
    needed(op.gain, Count(channels), 4);
    needed(op.bias, Count(channels), 4);
    needed(op.partials, groups * kStatsSlices * 2, 8);
    needed(op.affine, op.running ? 3 * groups : product({op.input.images, 2, channels}), 4);
    optional(op.earlier, 3 * groups, 4);
  }

  void operator()(const Norm& op) {
    require(op.head_size <= kMaxNormChannels && op.x.data, "the input does not suit a norm");
    needed(op.out, product({op.images, op.tokens, op.heads, op.head_size}), item_bytes(op.storage));
    for (const Rows* each : {&op.x, &op.scale, &op.shift}) {
      rows(*each, Count(op.images), Count(op.tokens), product({op.heads, op.head_size}), op.storage);
    }
    optional(op.gain, Count(op.head_size), 4);
    optional(op.bias, Count(op.head_size), 4);
  }

  void operator()(const Rope& op) {
    require(op.head_size <= kMaxHeadSize && op.head_size % 2 == 0 && op.x.data, "the input does not suit a rotation");
    needed(op.out, product({op.images, op.tokens, op.heads, op.head_size}), item_bytes(op.storage));
    rows(op.x, Count(op.images), Count(op.tokens), product({op.heads, op.head_size}), op.storage);
    needed(op.rotations, product({op.tables, op.tokens, op.head_size}), 4);
  }

  void operator()(const Attention& op) {
    const Count queries = product({op.images, op.queries}), keys = product({op.images, op.keys});
    const Count channels = product({op.heads, op.head_size}), key_channels = product({op.key_heads, op.head_size});
    require(op.head_size <= kMaxHeadSize && op.heads % op.key_heads == 0, "the heads do not suit attention");
    require(op.q_stride <= kMaxSize && op.k_stride <= kMaxSize && op.v_stride <= kMaxSize, "a stride is too large");
    require(Count(op.k_stride) >= key_channels, "the keys overlap");
    needed(op.q, span(queries, op.q_stride, channels), item_bytes(op.storage));
    needed(op.k, span(keys, op.k_stride, key_channels), item_bytes(op.storage));
    needed(op.v, span(keys, op.v_stride, key_channels), item_bytes(op.storage));
    needed(op.out, queries * channels, item_bytes(op.storage));
    if (const ScoreBias& bias = op.bias; bias.data) {
      require(bias.images_per_table >= 1, "a size is zero or too large");
      const Count head = span(Count(op.queries), bias.query_stride, Count(op.keys));
      const Count table = span(Count(op.heads), bias.head_stride, head);
      needed(bias.data, span(Count((op.images - 1) / bias.images_per_table + 1), bias.table_stride, table), 4);
    }
  }

  void operator()(const Quantise& op) {
    require(op.blocks != Blocks::none && op.blocks <= Blocks::q4_1 && (op.taps == 1 || op.taps == 9),
            "there is no such quantisation");
    require(op.elements > 0 && op.elements % (op.taps * kBlockInputs * limits_.panel_width) == 0,
            "the elements are not whole blocks");
    needed(op.packed, Count(op.elements), item_bytes(op.storage));
    needed(op.out, Count(op.elements / kBlockInputs) * Count(kBlockFormats[int(op.blocks)].bytes / 2), 2);
  }

  void operator()(const Hadamard& op) {
    require(op.size == 16 || op.size == 64 || op.size == 256, "there is no such rotation");
    needed(op.x, product({op.runs, op.size}), item_bytes(op.storage));
    needed(op.out, product({op.runs, op.size}), item_bytes(op.storage));
  }

  void operator()(const Emphasis& op) {
    needed(op.x, product({op.images, op.pixels, op.channels}), item_bytes(op.storage));
    needed(op.out, product({op.images, op.pixels, op.channels}), item_bytes(op.storage));
  }

 private:
  template <class Pointer>
  void optional(const Pointer& pointer, Count items, Index bytes_each) {
    if (!pointer) return;
    const auto reach =
        std::find_if(unchecked_.begin(), unchecked_.end(), [&](const Reach& each) { return each.field == &pointer; });
    require(reach != unchecked_.end() && items * Count(bytes_each) <= Count(reach->bytes),
            "an operand runs past the end of its buffer");
    require(reinterpret_cast<std::uintptr_t>(pointer) % std::uintptr_t(bytes_each) == 0, "an operand is misaligned");
    unchecked_.erase(reach);
  }

  template <class Pointer>
  void needed(const Pointer& pointer, Count items, Index bytes_each) {
    require(pointer != nullptr, "an operand is missing");
    optional(pointer, items, bytes_each);
  }

  template <class Transfer>
  void transfer(const Transfer& op) {
    require(op.bytes <= limits_.spill_bytes - op.position, "it runs past the end of the spill file");
    needed(op.data, Count(op.bytes), 1);
  }

  void rows(const Rows& operand, Count images, Count pixels, Count channels, Storage storage) {
    optional(operand.data, span(images, operand.image_stride, span(pixels, operand.stride, channels)),
             item_bytes(storage));
  }

  // Returns the channels of x and tail together.
  Index input(const Input& in) {
    require(in.x_channels <= kMaxChannels && in.tail_channels <= kMaxChannels && !in.tail == !in.tail_channels,
            "the channels disagree");
    const Count pixels = product({in.images, in.height, in.width});
    const Index channels = in.x_channels + in.tail_channels;
    needed(in.x, pixels * product({in.x_channels}), item_bytes(in.storage));
    optional(in.tail, pixels * Count(in.tail_channels), item_bytes(in.storage));
    optional(in.affine, product({in.images, 2, channels}), 4);
    return channels;
  }

  void multiplication(const Input& in, const PackedWeights& weights, const Output& out, Index taps) {
    const Index inputs = input(in), bytes_each = item_bytes(out.storage);
    const Count elements = product({out.images, out.height, out.width, out.channels});
    require(out.images == in.images && out.channels <= kMaxChannels, "the output does not suit the input");
    const bool gated = out.activation == Activation::geglu;
    needed(out.out, elements, bytes_each);
    optional(out.residual, elements, bytes_each);
    optional(out.bias, Count(out.channels << gated), 4);
    optional(out.image_bias, span(Count(out.images), out.image_bias_stride, Count(out.channels)), bytes_each);
    optional(out.gate, span(Count(out.images), out.gate_stride, Count(out.channels)), bytes_each);

    require(weights.blocks == Blocks::none || inputs % kBlockFormats[int(weights.blocks)].inputs == 0,
            "the inputs are not whole blocks");
    const Index outputs = out.channels << gated;
    const WeightLayout layout{outputs, inputs, taps, limits_.panel_width, weights.storage, gated, weights.blocks};
    needed(weights.data, Count(packed_bytes(layout)) / 4, 4);
  }

  std::vector<Reach>& unchecked_;
  const ListLimits& limits_;
};

}  // namespace

void check_bounds(const Command& command, std::vector<Reach> reaches, const ListLimits& limits) {
  std::visit(Checker(reaches, limits), command);
  require(reaches.empty(), "it has an operand whose size is not known");
}

}  // namespace impasto
