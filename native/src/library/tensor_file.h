// The header of a safetensors or GGUF file.
#pragma once

#include <map>

#include "library/file.h"
#include "library/number_types.h"

namespace impasto {

// Its bytes are known to lie within the file, and to be whole blocks.
struct StoredTensor {
  const NumberType* type;  // null if it is not supported
  std::string type_name;
  std::vector<Index> shape;
  Index elements, offset;
};

struct TensorFile {
  explicit TensorFile(const std::string& path);

  const StoredTensor* find(const std::string& key) const;
  std::string metadata_at(const std::string& key) const;  // empty if there is none
  const std::string* key_with(std::string_view mark) const;

  File file;
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

}  // namespace impasto
