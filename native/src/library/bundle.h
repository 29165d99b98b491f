// What a bundle holds, checked and as structs. src/impasto/bundle/ writes it, and docs/c-library.md gives its format.
#pragma once

#include <cstring>

#include "library/archive.h"
#include "library/json.h"

namespace impasto {

constexpr Index kBundleFormat = 1;

struct Network {
  std::string name, title;
  std::vector<std::string> prefixes, lora_prefixes;
};

// One place where a file may keep a tensor: one of so many equal runs of the rows under a key.
struct FileKey {
  std::string key;
  Index part, parts;
  bool transposed;
};

// A vector has one input and one tap.
struct Shape {
  Index rows, inputs, taps;
  bool is_vector;
  Index columns() const { return inputs * taps; }
};

struct Tensor {
  Index network;
  std::string name;
  Shape shape;
  std::vector<FileKey> keys;
  std::vector<std::string> lora_names;
  bool quantisable;
  bool optional;       // it is all zeros if a file lacks it
  bool more_rows;      // a file may have further rows
  Index fewer_inputs;  // a file may have only so many, and the rest are zeros
};

// Tensors stacked along their rows, of which outputs `first` to `end` are packed into one buffer.
struct Weight {
  std::vector<Index> tensors;
  Shape shape;
  bool gated;
  Index first, end;
};

struct Port {
  std::string name;
  Index offset, floats;
};

// A table with a row for each of several timesteps, and the port in which a step reads its own.
struct Handed {
  Port table, row;
};

enum class Role { setup, times, step };

struct Routine {
  Role role;
  Index list_offset, list_bytes, scratch_bytes, spill_bytes;
  std::vector<Index> weights;
  std::map<std::string, std::vector<Index>> kernels;  // each product's, by precision and instruction set
};

// One network at one shape. In its lists buffer 0 is the arena, whose first `ports_bytes` are the ports.
struct Program {
  std::string name;
  Index ports_bytes;
  std::vector<Port> inputs, outputs;
  std::vector<Handed> handed;
  std::vector<Index> weights;  // of buffer 1 and up
  std::vector<Routine> routines;
};

struct TextEncoder {
  Index pad_token, token_table, position_table;
};

struct Size {
  Index width, height;
  std::string name() const { return joined({width, "x", height}); }
};

// It never changes, so threads share it. Its members throw Damage.
class Bundle {
 public:
  explicit Bundle(Bytes data);

  bool has_program(const std::string& name) const { return archive.has(name + ".json"); }
  Program program(const std::string& name) const;
  Index network(const std::string& name) const;
  Index tensor_named_by(const Json& number) const { return number.integer(0, length(tensors) - 1); }

  template <class Row>
  std::vector<Row> table(const std::string& name) const {
    const Bytes data = archive.read(name);
    std::vector<Row> rows(data.size() / sizeof(Row));
    if (!rows.empty()) std::memcpy(rows.data(), data.data(), rows.size() * sizeof(Row));
    return rows;
  }

  const Archive archive;
  Json settings;  // the manifest, but for the tables below
  std::string family;
  std::vector<Size> sizes;
  std::vector<Network> networks;
  std::vector<Tensor> tensors;
  std::vector<Weight> weights;
  std::vector<TextEncoder> encoders;
};

}  // namespace impasto
