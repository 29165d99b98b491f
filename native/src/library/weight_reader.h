// From tensors in files to the rows of a weight, with its LoRAs merged and in the type that it is packed in.
#pragma once

#include "device.h"
#include "library/bundle.h"
#include "library/file.h"
#include "library/number_types.h"

namespace impasto {

// A matrix in a file, from element `first` of the tensor that starts at `offset`.
struct StoredMatrix {
  const ByteSource* file;  // null for zeros
  const NumberType* type;
  Index offset, first, rows, columns;
  bool transposed;

  // Writes rows of floats that lie `stride` apart. `raw` is room to work in.
  void read(Index first_row, Index count, float* to, Index stride, Bytes& raw) const;
};

// weight += scale * up * down
struct Patch {
  StoredMatrix up, down;
  float scale;
};

struct Source {
  StoredMatrix stored;
  const NumberType* packed;  // the type that it is packed in if it has no patch
  std::vector<Patch> patches;
};

using Sources = std::vector<Source>;  // one for each of the bundle's tensors

const NumberType& packed_type(const Weight& weight, const Sources& sources);

// One thread's means of reading, with buffers that serve one weight after another.
class WeightReader {
 public:
  // The most that its buffers take without a LoRA, and what a tensor's patches add.
  static constexpr Index kBytes = 16 << 20;
  static Index merging_bytes(const Source& source);

  WeightReader(const Bundle& bundle, const Sources& sources, Device& device)
      : bundle_(bundle), sources_(sources), device_(device) {}

  Device& device() { return device_; }
  const NumberType& type_of(const Weight& weight) const { return packed_type(weight, sources_); }
  // How many rows to ask for at a time.
  static Index run_rows(const Weight& weight);
  // Rows as `pack_rows` takes them. They last until the next call.
  const std::uint8_t* rows(const Weight& weight, Index first, Index count);

 private:
  void read_part(Index tensor, const NumberType& type, Index first, Index count, std::uint8_t* to);
  void merge(Index tensor, Index first, Index count);
  void pack_down(const Patch& patch, Index columns);

  const Bundle& bundle_;
  const Sources& sources_;
  Device& device_;
  Bytes raw_, rows_;
  Floats floats_, factor_;
  Index merging_ = -1;         // the tensor whose patches `downs_` are for
  std::vector<Floats> downs_;  // transposed and packed
};

}  // namespace impasto
