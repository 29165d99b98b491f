// The types in which files keep numbers, and converting between them and floats.
#pragma once

#include "library/error.h"

namespace impasto {

struct NumberType {
  const char* name;       // as safetensors and GGUF spell it
  int gguf;               // its number there, or -1
  Index elements, bytes;  // of a block
  // How the kernels keep it. The others are converted as they are read.
  const char* packed_name;
  Storage storage;
  Blocks blocks;
  void (*decode)(const std::uint8_t* from, Index blocks, float* to);
  void (*encode)(const float* from, Index blocks, std::uint8_t* to);  // null if nothing is converted to it

  Index bytes_of(Index count) const { return count / elements * bytes; }
};

// These give null for a type that is not supported.
const NumberType* type_named(std::string_view name);
const NumberType* type_in_gguf(Index number);

extern const NumberType &kFloat32, &kFloat16;

}  // namespace impasto
