#include "library/tensor_file.h"

#include <algorithm>
#include <cstring>

#include "library/json.h"

namespace impasto {
namespace {

constexpr Index kMaxHeaderBytes = 100'000'000;  // safetensors' own limit
constexpr Index kMaxTensors = 100'000;          // SDXL has 2,515
constexpr Index kMaxAxes = 8, kMaxGgufValues = 1'000'000, kMaxCount = Index{1} << 48;
constexpr const char *kCutShort = "it is cut short", *kSenselessShape = "a tensor's shape makes no sense";

Index elements_of(const std::vector<Index>& shape) {
  expect(length(shape) <= kMaxAxes, kSenselessShape);
  Index elements = 1;
  for (const Index side : shape) {
    expect(side == 0 || elements <= kMaxCount / side, kSenselessShape);
    elements *= side;
  }
  return elements;
}

void read_safetensors(TensorFile& own, Index header_bytes) {
  const Index start = 8 + header_bytes;
  expect(start <= own.file.size(), kCutShort);
  Bytes text(std::size_t(header_bytes), 0);
  own.file.read(8, text.data(), header_bytes);
  const Json header = Json::parse(text);
  expect(length(header.items()) <= kMaxTensors, "it has far too many tensors");
  for (const Json& entry : header.items()) {
    if (entry.key() == "__metadata__") continue;
    StoredTensor tensor{type_named(entry["dtype"].text()), entry["dtype"].text(), {}, 0, 0};
    for (const Json& side : entry["shape"].items()) tensor.shape.push_back(side.integer(0, kMaxCount));
    tensor.elements = elements_of(tensor.shape);
    const Index begin = entry["data_offsets"].at(0).integer(), end = entry["data_offsets"].at(1).integer(begin);
    expect(start + end <= own.file.size(), kCutShort);
    if (tensor.type && tensor.type->elements > 1) tensor.type = nullptr;
    expect(!tensor.type || end - begin == tensor.type->bytes_of(tensor.elements), kSenselessShape);
    tensor.offset = start + begin;
    own.tensors[entry.key()] = std::move(tensor);
  }
  if (const Json* metadata = header.find("__metadata__")) {
    for (const Json& value : metadata->items()) {
      if (value.is_text()) own.metadata[value.key()] = value.text();
    }
  }
}

class GgufReader {
 public:
  explicit GgufReader(TensorFile& own) : own_(own) {}

  void read() {
    take(4);
    if (const Index version = number(4); version != 2 && version != 3) {
      fail(IMPASTO_UNSUPPORTED, {own_.file.name(), " is GGUF version ", version,
                                 "; only little-endian 2 and 3 are supported. Use its .safetensors version."});
    }
    const Index tensors = number(8), values = number(8);
    expect(tensors <= kMaxTensors, "it has far too many tensors");
    for (Index index = 0; index < values; ++index) {
      const std::string key = text();
      value(key, number(4), 0);
    }
    for (Index index = 0; index < tensors; ++index) tensor();
    const auto stated = numbers_.find("general.alignment");
    const Index alignment = stated == numbers_.end() ? 32 : stated->second.back();
    expect(alignment >= 1, "its alignment makes no sense");
    const Index start = (position_ + alignment - 1) / alignment * alignment;
    for (auto& [key, each] : own_.tensors) {
      each.offset += start;
      expect(each.offset + (each.type ? each.type->bytes_of(each.elements) : 0) <= own_.file.size(), kCutShort);
    }
  }

 private:
  static constexpr Index kText = 8, kList = 9;
  // ComfyUI-GGUF reshapes a tensor whose rows do not hold whole blocks, and records its shape under this prefix.
  static constexpr const char* kTrueShape = "comfy.gguf.orig_shape.";

  // The header's length is not known ahead, so it is read in growing pieces.
  const std::uint8_t* take(Index bytes) {
    const Index end = position_ + bytes, held = length(header_);
    expect(end <= own_.file.size(), kCutShort);
    expect(end <= kMaxHeaderBytes, "its header is far too large");
    if (end > held) {
      header_.resize(std::size_t(std::min(own_.file.size(), end + held + (1 << 16))));
      own_.file.read(held, header_.data() + held, length(header_) - held);
    }
    position_ = end;
    return header_.data() + end - bytes;
  }

  // Whatever is too large to be a count comes out as the largest count, which no check lets pass.
  Index number(Index bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(bytes), std::size_t(bytes));
    return Index(std::min<std::uint64_t>(value, kMaxCount));
  }

  std::string text() {
    const Index bytes = number(8);
    const std::uint8_t* const data = take(bytes);
    return std::string(data, data + bytes);
  }

  void value(const std::string& key, Index kind, Index depth) {
    static constexpr Index kSizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    expect(kind < Index(std::size(kSizes)), "its header has a value of an unknown type");
    expect(++values_ <= kMaxGgufValues && depth <= 8, "its header is too deep or too long");
    if (kind == kList) {
      const Index inner = number(4), count = number(8);
      const std::string own_key = count <= kMaxAxes ? key : "";
      for (Index index = 0; index < count; ++index) value(own_key, inner, depth + 1);
    } else if (kind == kText) {
      own_.metadata[key] = text();
    } else {
      numbers_[key].push_back(number(kSizes[kind]));
    }
  }

  void tensor() {
    const std::string key = text();
    const Index axes = number(4);
    expect(axes <= kMaxAxes, kSenselessShape);
    StoredTensor own{};
    for (Index axis = 0; axis < axes; ++axis) own.shape.insert(own.shape.begin(), number(8));
    const Index type = number(4);
    own.type = type_in_gguf(type), own.type_name = own.type ? own.type->name : joined({"GGUF type ", type});
    own.offset = number(8), own.elements = elements_of(own.shape);
    expect(!own.type || (axes ? own.shape.back() : 1) % own.type->elements == 0, kSenselessShape);
    if (const auto true_shape = numbers_.find(kTrueShape + key); true_shape != numbers_.end()) {
      expect(elements_of(own.shape = true_shape->second) == own.elements, kSenselessShape);
    }
    own_.tensors[key] = std::move(own);
  }

  TensorFile& own_;
  Bytes header_;
  Index position_ = 0, values_ = 0;
  std::map<std::string, std::vector<Index>> numbers_;
};

}  // namespace

TensorFile::TensorFile(const std::string& path) : file(path) {
  char start[9] = {};
  file.read(0, start, std::min<Index>(9, file.size()));
  std::uint64_t header_bytes;
  std::memcpy(&header_bytes, start, 8);
  try {
    if (starts_with({start, 9}, "GGUF")) {
      GgufReader(*this).read();
    } else if (start[8] == '{' && header_bytes <= kMaxHeaderBytes) {
      read_safetensors(*this, Index(header_bytes));
    } else if (starts_with({start, 9}, "PK\3\4") || starts_with({start, 9}, "\x80\2")) {
      fail(IMPASTO_UNSUPPORTED, {file.name(), " is a PyTorch or ZIP file, and only safetensors and GGUF are read. ",
                                 "Use its .safetensors version, or make one with `impasto convert`."});
    } else {
      throw Damage("it is neither safetensors nor GGUF");
    }
  } catch (const Damage& damage) {
    fail(IMPASTO_DAMAGED_FILE, {file.name(), " is damaged: ", damage.what(), ". Download it again."});
  }
}

const StoredTensor* TensorFile::find(const std::string& key) const {
  const auto found = tensors.find(key);
  return found == tensors.end() ? nullptr : &found->second;
}

std::string TensorFile::metadata_at(const std::string& key) const {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

const std::string* TensorFile::key_with(std::string_view mark) const {
  for (const auto& [key, tensor] : tensors) {
    if (contains(key, mark)) return &key;
  }
  return nullptr;
}

}  // namespace impasto
