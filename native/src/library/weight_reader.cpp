#include "library/weight_reader.h"

#include <algorithm>

#include "packing.h"

namespace impasto {
namespace {

constexpr Index kRunElements = 1 << 19;

template <class Vector>
auto* with_room(Vector& vector, Index count) {
  if (length(vector) < count) vector = Vector(), vector.resize(std::size_t(count));
  return vector.data();
}

void read_elements(const StoredMatrix& from, Index first, Index count, float* to, Bytes& raw) {
  const NumberType& type = *from.type;
  const Index skipped = first % type.elements, blocks = (skipped + count + type.elements - 1) / type.elements;
  from.file->read(from.offset + type.bytes_of(first), with_room(raw, blocks * type.bytes), blocks * type.bytes);
  if (blocks * type.elements == count) return type.decode(raw.data(), blocks, to);
  Floats whole(std::size_t(blocks * type.elements));
  type.decode(raw.data(), blocks, whole.data());
  std::copy_n(whole.data() + skipped, count, to);
}

const NumberType& type_with_patches(const Source& source) {
  if (source.patches.empty()) return *source.packed;
  const NumberType& stored = *source.stored.type;
  // A small change to coarse numbers would be rounded back to the same codes, and bfloat16 would lose it too.
  if (source.packed->elements > 1 && stored.elements == 1 && stored.bytes > 1) return *source.packed;
  return stored.storage == Storage::f32 ? kFloat32 : kFloat16;
}

struct Encoding {
  const NumberType& type;
  const Shape& shape;
  const float* from;
  std::uint8_t* to;
  Index rows, rows_per_task;
};

// A filter bank's blocks run along its inputs, one tap after another.
void encode_rows(const void* context, Index task, float*) {
  const auto& [type, shape, from, to, rows, rows_per_task] = *static_cast<const Encoding*>(context);
  const Index first = task * rows_per_task, count = std::min(rows_per_task, rows - first), columns = shape.columns();
  std::uint8_t* block = to + type.bytes_of(first * columns);
  if (type.elements == 1 || shape.taps == 1) {
    return type.encode(from + first * columns, count * columns / type.elements, block);
  }
  for (Index line = first * shape.taps; line < (first + count) * shape.taps; ++line) {
    const float* const start = from + line / shape.taps * columns + line % shape.taps;
    for (Index input = 0; input < shape.inputs; input += kBlockInputs, block += type.bytes) {
      float gathered[kBlockInputs];
      for (Index i = 0; i < kBlockInputs; ++i) gathered[i] = start[(input + i) * shape.taps];
      type.encode(gathered, 1, block);
    }
  }
}

}  // namespace

void StoredMatrix::read(Index first_row, Index count, float* to, Index stride, Bytes& raw) const {
  if (!file || stride != columns) std::fill_n(to, count * stride, 0.f);
  if (!file) return;
  if (transposed) {
    Floats column(std::size_t(count), 0);
    for (Index at = 0; at < columns; ++at) {
      read_elements(*this, first + at * rows + first_row, count, column.data(), raw);
      for (Index row = 0; row < count; ++row) to[row * stride + at] = column[row];
    }
    return;
  }
  const Index together = stride == columns ? count : 1;
  for (Index row = 0; row < count; row += together) {
    read_elements(*this, first + (first_row + row) * columns, together * columns, to + row * stride, raw);
  }
}

const NumberType& packed_type(const Weight& weight, const Sources& sources) {
  if (weight.shape.is_vector) return kFloat32;
  const NumberType* const first = &type_with_patches(sources[weight.tensors[0]]);
  bool alike = true, fit_halves = true;
  for (const Index tensor : weight.tensors) {
    const NumberType& own = type_with_patches(sources[tensor]);
    alike &= &own == first, fit_halves &= own.storage == Storage::f16;
  }
  return alike ? *first : fit_halves ? kFloat16 : kFloat32;
}

Index WeightReader::merging_bytes(const Source& source) {
  Index all = 0, largest = 0;
  for (const Patch& patch : source.patches) {
    const Index floats = (patch.down.rows + kChunk) * (source.stored.columns + 128);
    all += floats, largest = std::max(largest, floats + patch.up.rows * patch.up.columns);
  }
  return 4 * (all + 3 * largest);  // one factor is also there as stored, as floats and transposed
}

Index WeightReader::run_rows(const Weight& weight) {
  return std::max<Index>(kRunElements / weight.shape.columns() / 32, 1) * 32;  // whole panels
}

const std::uint8_t* WeightReader::rows(const Weight& weight, Index first, Index count) {
  const NumberType& type = type_of(weight);
  const Index row_bytes = type.bytes_of(weight.shape.columns());
  std::uint8_t* const to = with_room(rows_, count * row_bytes);
  Index start = 0;
  for (const Index tensor : weight.tensors) {
    const Index own_rows = bundle_.tensors[tensor].shape.rows;
    const Index begin = std::max(first, start), end = std::min(first + count, start + own_rows);
    if (begin < end) read_part(tensor, type, begin - start, end - begin, to + (begin - first) * row_bytes);
    start += own_rows;
  }
  return to;
}

void WeightReader::read_part(Index tensor, const NumberType& type, Index first, Index count, std::uint8_t* to) {
  const Source& source = sources_[tensor];
  const StoredMatrix& stored = source.stored;
  const Shape& shape = bundle_.tensors[tensor].shape;
  const Index columns = shape.columns(), elements = count * columns;
  const bool as_stored = stored.file && stored.type == &type && stored.columns == columns && !stored.transposed;
  if (as_stored && source.patches.empty() && (type.elements == 1 || shape.taps == 1)) {
    return stored.file->read(stored.offset + type.bytes_of(stored.first + first * columns), to,
                             type.bytes_of(elements));
  }
  expect(type.encode, "a weight cannot be packed");
  stored.read(first, count, with_room(floats_, elements), columns, raw_);
  if (!source.patches.empty()) {
    merge(tensor, first, count);
  } else if (stored.type->elements > 1 && type.elements > 1) {  // Python too goes through float16 from blocks to blocks
    kFloat16.encode(floats_.data(), elements, with_room(raw_, 2 * elements));
    kFloat16.decode(raw_.data(), elements, floats_.data());
  }
  const Encoding encoding{type, shape, floats_.data(), to, count, 1 + (1 << 14) / columns};
  run_tasks(device_.pool(), (count + encoding.rows_per_task - 1) / encoding.rows_per_task, encode_rows, &encoding);
}

void WeightReader::pack_down(const Patch& patch, Index columns) {
  const Index rank = patch.down.rows;
  patch.down.read(0, rank, with_room(factor_, rank * columns), columns, raw_);
  Floats transposed(std::size_t(rank * columns));
  for (Index column = 0; column < columns; ++column) {
    for (Index row = 0; row < rank; ++row) transposed[column * rank + row] = factor_[row * columns + column];
  }
  const WeightLayout layout{columns, rank, 1, device_.panel_width(), Storage::f32, false, Blocks::none};
  Floats& packed = downs_.emplace_back(std::size_t(packed_bytes(layout) / 4));
  pack_rows(layout, transposed.data(), 0, columns, packed.data(), device_.pool());
}

// Each patch is a linear layer on the rows of `up`, whose residual is the weight.
void WeightReader::merge(Index tensor, Index first, Index count) {
  const std::vector<Patch>& patches = sources_[tensor].patches;
  const Index columns = bundle_.tensors[tensor].shape.columns();
  if (merging_ != tensor) {
    merging_ = -1, downs_.clear();
    for (const Patch& patch : patches) pack_down(patch, columns);
    merging_ = tensor;
  }
  for (Index index = 0; index < length(patches); ++index) {
    const Index rank = patches[index].up.columns;
    patches[index].up.read(first, count, with_room(factor_, count * rank), rank, raw_);
    for (Index at = 0; at < count * rank; ++at) factor_[at] *= patches[index].scale;
    Linear op{};
    op.input.x = factor_.data(), op.weights.data = downs_[index].data();
    op.output.residual = op.output.out = floats_.data();
    op.input.images = op.input.height = op.output.images = op.output.height = 1;
    op.input.width = op.output.width = count;
    op.input.x_channels = rank, op.output.channels = columns;
    device_.run(op);
  }
}

}  // namespace impasto
