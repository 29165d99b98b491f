#include "library/bundle.h"

namespace impasto {
namespace {

// With these, no sum of the sizes of a bundle's buffers can overflow.
constexpr Index kMaxSide = 1 << 20, kMaxElements = Index{1} << 34, kMaxBufferBytes = Index{1} << 38;
constexpr Index kMaxPictureSide = 16384;

template <class Read>
auto each_of(const Json& list, Read read) {
  std::vector<decltype(read(list))> found;
  for (const Json& item : list.items()) found.push_back(read(item));
  return found;
}

std::vector<Index> numbers(const Json& list, Index least, Index most) {
  return each_of(list, [=](const Json& item) { return item.integer(least, most); });
}

Index optional_number(const Json& object, const char* key) {
  return object.find(key) ? object[key].integer(0, kMaxSide) : 0;
}

Tensor read_tensor(const Json& own, Index networks) {
  const std::vector<Index> sides = numbers(own["shape"], 1, kMaxSide);
  expect(sides.size() == 1 || (sides.size() == 3 && (sides[2] == 1 || sides[2] == 9)), "a shape makes no sense");
  const auto read_key = [](const Json& key) {
    const Index parts = key.at(2).integer(1, 16);
    return FileKey{key.at(0).text(), key.at(1).integer(0, parts - 1), parts, key.at(3).number() != 0};
  };
  return {own["network"].integer(0, networks - 1),
          own["name"].text(),
          sides.size() == 1 ? Shape{sides[0], 1, 1, true} : Shape{sides[0], sides[1], sides[2], false},
          each_of(own["keys"], read_key),
          own["lora_names"].texts(),
          own["quantisable"].number() != 0,
          optional_number(own, "optional") != 0,
          optional_number(own, "more_rows") != 0,
          optional_number(own, "fewer_inputs")};
}

Weight read_weight(const Json& own, const std::vector<Tensor>& tensors) {
  Weight weight{numbers(own.at(0), 0, length(tensors) - 1), {}, own.at(1).number() != 0, 0, 0};
  Index rows = 0;
  for (const Index tensor : weight.tensors) {
    const Shape& part = tensors[tensor].shape;
    expect(!rows || (part.inputs == weight.shape.inputs && part.taps == weight.shape.taps), "a stack is ragged");
    weight.shape = part, weight.shape.rows = rows += part.rows;
    expect(rows <= kMaxElements / part.columns(), "a weight is far too large");
  }
  weight.first = own.at(2).integer(0, rows - 1), weight.end = own.at(3).integer(weight.first + 1, rows);
  expect(!weight.gated || (rows % 2 == 0 && weight.first % 2 == 0 && weight.end % 2 == 0), "a gate is missing");
  return weight;
}

Port read_port(std::string name, const Json& offset, const Json& floats, Index ports_bytes) {
  const Index start = offset.integer(0, ports_bytes);
  return {std::move(name), start, floats.integer(1, (ports_bytes - start) / 4)};
}

Routine read_routine(const Json& own, const std::vector<Index>& weights) {
  const std::string& role = own["role"].text();
  Routine routine{role == "setup"   ? Role::setup
                  : role == "times" ? Role::times
                                    : Role::step,
                  own["list"].at(0).integer(0, kMaxBufferBytes),
                  own["list"].at(1).integer(0, kMaxBufferBytes),
                  own["scratch_bytes"].integer(0, kMaxBufferBytes),
                  own["spill_bytes"].integer(0, kMaxBufferBytes),
                  {},
                  {}};
  for (const Index buffer : numbers(own["buffers"], 1, length(weights))) routine.weights.push_back(weights[buffer - 1]);
  for (const Json& chosen : own["kernels"].items()) routine.kernels[chosen.key()] = numbers(chosen, 0, 255);
  return routine;
}

}  // namespace

Bundle::Bundle(Bytes data) : archive(std::move(data)) {
  const Json manifest = Json::parse(archive.read("manifest.json"));
  if (const Index format = manifest["format"].integer(); format != kBundleFormat) {
    fail(IMPASTO_UNSUPPORTED, {"The bundle has format ", format, ", and this library reads format ", kBundleFormat,
                               ". Upgrade the library, or export the bundle with the library's release."});
  }
  settings = manifest["settings"];
  family = settings["title"].text();
  sizes = each_of(settings["sizes"], [](const Json& size) {
    return Size{size.at(0).integer(16, kMaxPictureSide), size.at(1).integer(16, kMaxPictureSide)};
  });
  networks = each_of(manifest["networks"], [](const Json& own) {
    return Network{own["name"].text(), own["title"].text(), own["prefixes"].texts(), own["lora_prefixes"].texts()};
  });
  tensors = each_of(manifest["tensors"], [&](const Json& own) { return read_tensor(own, length(networks)); });
  weights = each_of(manifest["weights"], [&](const Json& own) { return read_weight(own, tensors); });
  encoders = each_of(settings["encoders"], [&](const Json& own) {
    return TextEncoder{own["pad_token"].integer(), tensor_named_by(own["token_table"]),
                       tensor_named_by(own["position_table"])};
  });
  expect(!sizes.empty() && !encoders.empty(), "it has no size or no text encoder");
  for (const Size& size : sizes) expect(size.width % 8 == 0 && size.height % 8 == 0, "a size makes no sense");
}

Program Bundle::program(const std::string& name) const {
  const Json own = Json::parse(archive.read(name + ".json"));
  const Index bytes = own["ports_bytes"].integer(1, kMaxBufferBytes);
  const auto named_port = [=](const Json& port) { return read_port(port.at(0).text(), port.at(1), port.at(2), bytes); };
  const auto handed = [=](const Json& pair) {
    return Handed{read_port("", pair.at(0), pair.at(1), bytes), read_port("", pair.at(2), pair.at(3), bytes)};
  };
  Program program{name,
                  bytes,
                  each_of(own["inputs"], named_port),
                  each_of(own["outputs"], named_port),
                  each_of(own["handed"], handed),
                  numbers(own["weights"], 0, length(weights) - 1),
                  {}};
  program.routines = each_of(own["routines"], [&](const Json& each) { return read_routine(each, program.weights); });
  return program;
}

Index Bundle::network(const std::string& name) const {
  for (Index index = 0; index < length(networks); ++index) {
    if (networks[index].name == name) return index;
  }
  throw Damage("it lacks the network " + name);
}

}  // namespace impasto
