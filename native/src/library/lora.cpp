#include "library/lora.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace impasto {
namespace {

constexpr Index kMaxRank = 4096;

struct Layer {
  const StoredTensor *down = nullptr, *up = nullptr, *alpha = nullptr;
};

void refuse_other_kinds(const TensorFile& file) {
  static constexpr const char* kKinds[][2] = {{".hada_", "a LoHa"},
                                              {".lokr_", "a LoKr"},
                                              {"dora_scale", "a DoRA"},
                                              {"lora_magnitude_vector", "a DoRA"},
                                              {"oft_", "an OFT"},
                                              {"lora_mid", "a LoCon with a core"},
                                              {"lora_controlnet", "a ControlNet"}};
  for (const auto& [mark, kind] : kKinds) {
    if (file.key_with(mark)) {
      fail(IMPASTO_UNSUPPORTED, {file.file.name(), " is ", kind, ", and the library takes only plain LoRAs. ",
                                 "Merge it into the checkpoint with `impasto convert --lora`."});
    }
  }
}

// The file's layers by their names, with underscores for dots: kohya writes them so, and that cannot be undone.
std::map<std::string, Layer> layers_of(const TensorFile& file) {
  static constexpr std::pair<const char*, const StoredTensor * Layer::*> kEndings[] = {
      {"_lora_down_weight", &Layer::down},
      {"_lora_up_weight", &Layer::up},
      {"_lora_A_weight", &Layer::down},
      {"_lora_B_weight", &Layer::up},
      {"_lora_A_default_weight", &Layer::down},
      {"_lora_B_default_weight", &Layer::up},
      {"_lora_linear_layer_down_weight", &Layer::down},
      {"_lora_linear_layer_up_weight", &Layer::up},
      {"_alpha", &Layer::alpha}};
  std::map<std::string, Layer> layers;
  for (const auto& [key, tensor] : file.tensors) {
    std::string flat = key;
    if (const std::size_t at = flat.find(".processor."); at != flat.npos) flat.erase(at, 10);
    std::replace(flat.begin(), flat.end(), '.', '_');
    for (const auto& [ending, role] : kEndings) {
      if (ends_with(flat, ending)) layers[flat.substr(0, flat.size() - std::strlen(ending))].*role = &tensor;
    }
  }
  return layers;
}

// PEFT keeps alphas out of the tensors: diffusers puts them in the metadata, and PEFT itself in a file beside.
Json peft_settings(const TensorFile& file) {
  const std::string &path = file.file.path(), own = "adapter_model.safetensors";
  const std::string text = file.metadata_at("lora_adapter_metadata");
  if (!text.empty() || file.file.name() != own) return Json::parse(text.empty() ? "{}" : text);
  const std::string beside = path.substr(0, path.size() - own.size()) + "adapter_config.json";
  return size_or_zero(beside) ? Json::parse(File(beside).read_all(1 << 22)) : Json();
}

class LoraMatcher {
 public:
  LoraMatcher(const Bundle& bundle, const TensorFile& file) : bundle_(bundle), file_(file), peft_(peft_settings(file)) {
    for (Index index = 0; index < length(bundle.tensors); ++index) {
      const Tensor& tensor = bundle.tensors[index];
      for (const std::string& name : tensor.lora_names) names_[joined({tensor.network, " ", name})] = index;
    }
  }

  // The tensor that a layer is for, or -1.
  Index tensor_of(const std::string& layer) const {
    for (Index network = 0; network < length(bundle_.networks); ++network) {
      for (const std::string& prefix : bundle_.networks[network].lora_prefixes) {
        if (!starts_with(layer, prefix)) continue;
        const auto found = names_.find(joined({network, " ", layer.substr(prefix.size())}));
        if (found != names_.end()) return found->second;
      }
    }
    return -1;
  }

  Patch patch(const std::string& name, const Layer& layer, const Tensor& tensor, double strength) const {
    const StoredMatrix up = matrix(*layer.up), down = matrix(*layer.down);
    expect(up.columns == down.rows && down.rows <= kMaxRank, "a layer's rank makes no sense");
    const Shape& shape = tensor.shape;
    // An ordinary model's LoRA suits the inpainting model that was made from it.
    const bool fewer = down.columns == tensor.fewer_inputs * shape.taps && down.columns < shape.columns();
    if (up.rows != shape.rows || shape.is_vector || (down.columns != shape.columns() && !fewer)) {
      refuse(joined({excerpt(name), " is ", up.rows, "x", down.columns, " where the model's is ", shape.rows, "x",
                     shape.columns()}));
    }
    const double factor = scale(name, layer, double(down.rows));
    expect(std::abs(factor) < 1e30, "an alpha makes no sense");
    return {up, down, float(factor * strength)};
  }

  [[noreturn]] void refuse(const std::string& misfit) const {
    fail(IMPASTO_UNSUPPORTED, {file_.file.name(), " is not a LoRA for this ", bundle_.family, " model: ", misfit,
                               ". Use it with the model that it was made for."});
  }

 private:
  StoredMatrix matrix(const StoredTensor& stored) const {
    expect(stored.type && stored.elements, "a tensor is empty or of an unknown type");
    const Index rows = stored.shape.empty() ? 1 : stored.shape[0];
    return {&file_.file, stored.type, stored.offset, 0, rows, stored.elements / rows, false};
  }

  double scale(const std::string& name, const Layer& layer, double rank) const {
    std::string network = "unet";
    for (const char* other : {"text_encoder", "text_encoder_2"}) network = starts_with(name, other) ? other : network;
    const auto setting = [&](const std::string& key) {
      const Json* const own = peft_.find(network + "." + key);
      return own ? own : peft_.find(key);
    };
    const Json* alpha = setting("lora_alpha");
    if (const Json* const patterns = setting("alpha_pattern")) {
      for (auto each = patterns->items().rbegin(); each != patterns->items().rend(); ++each) {  // the first wins
        std::string ending = "_";
        for (const char letter : each->key()) {
          ending.append(!contains("^$\\", {&letter, 1}), letter == '.' ? '_' : letter);
        }
        if (ends_with("_" + name, ending)) alpha = &*each;
      }
    }
    const bool stabilised = setting("use_rslora") && setting("use_rslora")->number() != 0;
    const double divisor = stabilised ? std::sqrt(rank) : rank;
    if (!layer.alpha) return alpha ? alpha->number() / divisor : 1;
    expect(layer.alpha->elements == 1, "an alpha makes no sense");
    float stored = 0;
    Bytes raw;
    matrix(*layer.alpha).read(0, 1, &stored, 1, raw);
    return stored / divisor;
  }

  const Bundle& bundle_;
  const TensorFile& file_;
  const Json peft_;
  std::map<std::string, Index> names_;
};

}  // namespace

void apply_lora(const Bundle& bundle, const TensorFile& file, const impasto_lora& use, Sources& sources,
                const Notify& note) try {
  refuse_other_kinds(file);
  const LoraMatcher matcher(bundle, file);
  std::set<Index> changed;
  Index used_keys = 0, unet_layers = 0, unet_matches = 0;
  for (const auto& [name, layer] : layers_of(file)) {
    if (!layer.up || !layer.down) continue;
    const Index index = matcher.tensor_of(name);
    const bool of_text = contains(name, "encoder_");
    unet_layers += !of_text, unet_matches += !of_text && index >= 0;
    if (index < 0 || !changed.insert(index).second) continue;
    const Patch patch = matcher.patch(name, layer, bundle.tensors[index], of_text ? use.text_strength : use.strength);
    if (patch.scale != 0) sources[index].patches.push_back(patch);
    used_keys += 2 + !!layer.alpha;
  }
  // Families share text encoders and the sizes of some blocks, so a part of another's LoRA may fit.
  if (changed.empty() || 2 * unet_matches < unet_layers) matcher.refuse("few or none of its layers are in the model");
  if (const Index spare = length(file.tensors) - used_keys) {
    note(joined({file.file.name(), ": ", spare, " of ", length(file.tensors), " keys are not used."}));
  }
} catch (const Damage& damage) {
  fail(IMPASTO_DAMAGED_FILE, {file.file.name(), " is damaged: ", damage.what(), ". Download it again."});
}

}  // namespace impasto
