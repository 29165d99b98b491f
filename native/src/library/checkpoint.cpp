#include "library/checkpoint.h"

#include <cmath>

namespace impasto {
namespace {

struct Match {
  const StoredTensor* stored;
  const FileKey* key;
};

Match match(const Tensor& tensor, const TensorFile& file, const std::string& prefix) {
  for (const FileKey& key : tensor.keys) {
    if (const StoredTensor* stored = file.find(prefix + key.key)) return {stored, &key};
  }
  return {};
}

// The prefix behind which most of the network's tensors are, if any is.
std::optional<std::string> best_prefix(const Bundle& bundle, Index network, const TensorFile& file) {
  std::optional<std::string> best;
  Index most = 0;
  for (const std::string& prefix : bundle.networks[network].prefixes) {
    Index found = 0;
    for (const Tensor& tensor : bundle.tensors) {
      found += tensor.network == network && match(tensor, file, prefix).stored;
    }
    if (found > most) most = found, best = prefix;
  }
  return best;
}

// The tensor as a matrix, if its shape suits. A file may hold a matrix as a 1x1 filter.
std::optional<StoredMatrix> as_matrix(const Tensor& tensor, const Match& found, const File& file) {
  std::vector<Index> shape = found.stored->shape;
  const Shape& wanted = tensor.shape;
  const Index side = wanted.taps == 9 ? 3 : 1;
  if (found.key->transposed && shape.size() != 2) return std::nullopt;
  if (found.key->transposed) std::swap(shape[0], shape[1]);
  if (wanted.is_vector ? shape.size() != 1 : shape.size() != 2 && shape.size() != 4) return std::nullopt;
  shape.resize(4, 1);
  const Index rows = wanted.rows * found.key->parts, columns = shape[1] * wanted.taps;
  const bool rows_suit = shape[0] == rows || (tensor.more_rows && shape[0] > rows);
  const bool inputs_suit = shape[1] == wanted.inputs || (shape[1] && shape[1] == tensor.fewer_inputs);
  if (!rows_suit || !inputs_suit || shape[1] > wanted.inputs || shape[2] != side || shape[3] != side) {
    return std::nullopt;
  }
  if (found.key->transposed && found.key->parts > 1) return std::nullopt;
  const Index first = found.key->part * wanted.rows * columns;
  return StoredMatrix{&file,   found.stored->type,   found.stored->offset, first, wanted.rows,
                      columns, found.key->transposed};
}

const NumberType* type_to_pack(const Tensor& tensor, const StoredMatrix& stored, const NumberType* quantised) {
  const Shape& shape = tensor.shape;
  if (quantised && tensor.quantisable && shape.inputs % kBlockInputs == 0) return quantised;
  const NumberType& type = *stored.type;
  const bool rows_are_blocks =
      shape.taps == 1 && !stored.transposed && stored.columns == shape.inputs && shape.inputs % type.elements == 0;
  if (type.packed_name && (type.elements == 1 || rows_are_blocks)) return &type;
  return type.storage == Storage::f32 ? &kFloat32 : &kFloat16;
}

std::string listed(const std::vector<Index>& shape) {
  std::string text;
  for (const Index side : shape) text += joined({text.empty() ? "" : "x", side});
  return text;
}

[[noreturn]] void refuse(const Bundle& bundle, const TensorFile& file, const std::string& misfit) {
  const std::string name = file.file.name(), kind = kind_of(bundle, file);
  if (kind.empty() || kind == bundle.family) {
    fail(IMPASTO_UNSUPPORTED, {name, " does not suit this ", bundle.family, " bundle: ", misfit,
                               ". Use another file, or export a bundle from this one."});
  }
  const char* const way_out = starts_with(kind, "a ") ? "Name a checkpoint"
                              : kind == "SD 1" || kind == "SD 2" || kind == "SDXL"
                                  ? "Use a bundle for that family"
                                  : "The library runs only SD 1, SD 2 and SDXL";
  fail(IMPASTO_UNSUPPORTED, {name, " is ", kind, ", and this bundle is for ", bundle.family, ". ", way_out, "."});
}

const NumberType* requested_type(const char* name) {
  if (!name) return nullptr;
  const NumberType* const type = type_named(ascii_lower(name));
  if (type && type->elements == kBlockInputs) return type;
  fail(IMPASTO_INVALID_ARGUMENT,
       {"Unknown weight type '", excerpt(name), "'. Choose from q8_0, q5_0, q5_1, q4_0 and q4_1."});
}

// The letters and digits of a file's name, in lower case, with a space before each word.
std::string words_of(const std::string& name) {
  std::string words;
  char before = 0;
  const auto within = [](char each, char first, char last) { return each >= first && each <= last; };
  for (const char each : name) {
    const bool lower = within(each, 'a', 'z'), upper = within(each, 'A', 'Z'), digit = within(each, '0', '9');
    const bool goes_on =
        digit ? within(before, '0', '9') : within(before, 'A', 'Z') || (lower && within(before, 'a', 'z'));
    if (lower || upper || digit) words += joined({goes_on ? "" : " ", std::string(1, each)});
    before = each;
  }
  return ascii_lower(words) + " ";
}

// "v", "eps", "flow" or nothing. It follows families/sd/name_clues.py.
std::string named_prediction(const std::string& name) {
  const std::string words = words_of(name);
  const auto has = [&](std::initializer_list<const char*> spellings) {
    bool found = false;
    for (const char* spelling : spellings) found |= contains(words, spelling);
    return found;
  };
  if (has({"rectified flow", "rectifiedflow", "flow match", "flowmatch", "nyaflow"})) return "flow";
  const bool v = has({"vpred ", "v pred ", "vprediction ", "v prediction "}) && !has({" no v", " non v", " not v"});
  return v == has({" eps ", " epsilon "}) ? "" : v ? "v" : "eps";
}

// The `parameterization` of an LDM config beside the file, or nothing.
std::string configured_prediction(const std::string& path) {
  constexpr Index kMaxBytes = 1 << 20;
  const std::string config = path.substr(0, path.rfind('.')) + ".yaml";
  if (!size_or_zero(config) || size_or_zero(config) > kMaxBytes) return "";
  std::string bare = "\n";  // without blanks, quotes, and the zeros of UTF-16
  for (const std::uint8_t each : File(config).read_all(kMaxBytes)) {
    if (each == '\n' || (each > ' ' && each != '"' && each != '\'')) bare += char(each);
  }
  constexpr std::string_view kKey = "\nparameterization:";
  const std::size_t key = bare.find(kKey), value = key + kKey.size();
  return key == bare.npos ? "" : ascii_lower(bare.substr(value, bare.find_first_of("\n#", value) - value));
}

std::string stated_prediction(const TensorFile& file) {
  const std::string stated = ascii_lower(file.metadata_at("modelspec.prediction_type"));
  if (!stated.empty()) return stated[0] == 'v' ? "v" : starts_with(stated, "eps") ? "eps" : stated;
  const bool is_v = ends_with(file.metadata_at("modelspec.architecture"), "768-v") ||
                    ascii_lower(file.metadata_at("ss_v_parameterization")) == "true";
  return is_v ? "v" : "";
}

double spread_of(const StoredMatrix& vector) {
  Floats values(std::size_t(vector.rows * vector.columns));
  Bytes raw;
  vector.read(0, vector.rows, values.data(), vector.columns, raw);
  double sum = 0, squares = 0;
  for (const double value : values) sum += value, squares += value * value;
  const double count = double(values.size());
  return std::sqrt(squares / count - sum * sum / (count * count));
}

}  // namespace

std::string kind_of(const Bundle& bundle, const TensorFile& file) {
  for (const Json& kind : bundle.settings["other_files"].items()) {
    for (const Json& mark : kind.items()) {
      if (file.key_with(mark.text())) return kind.key();
    }
  }
  return "";
}

Checkpoint::Checkpoint(const Bundle& bundle, const impasto_model_options& options, const Notify& note)
    : bundle_(bundle) {
  if (!options.checkpoint) fail(IMPASTO_INVALID_ARGUMENT, {"No checkpoint is named. Set the option `checkpoint`."});
  const NumberType* const quantised = requested_type(options.weight_type);
  for (const Tensor& tensor : bundle.tensors) {
    sources.push_back({{nullptr, &kFloat16, 0, 0, tensor.shape.rows, tensor.shape.columns(), false}, &kFloat16, {}});
  }
  const TensorFile& main = files_.emplace_back(options.checkpoint);
  const auto given = [&](const char* path) -> const TensorFile& { return path ? files_.emplace_back(path) : main; };
  name = main.file.name();
  bind("unet", main, quantised);
  require("unet");
  if (options.text_encoder_2 && length(bundle.encoders) < 2) {
    fail(IMPASTO_INVALID_ARGUMENT, {"This bundle's model has one text encoder. Leave out `text_encoder_2`."});
  }
  for (Index index = 0; index < length(bundle.encoders); ++index) {
    const std::string& network = bundle.networks[bundle.tensors[bundle.encoders[index].token_table].network].name;
    bind(network, given(index ? options.text_encoder_2 : options.text_encoder), quantised);
    require(network);
  }
  const TensorFile& vae = given(options.vae);
  bind("decoder", vae, nullptr);
  bind("encoder", vae, nullptr);
  if (options.taesd) {
    bind("taesd", given(options.taesd), nullptr);
  } else {
    lacking_.emplace("taesd", Error(IMPASTO_INVALID_ARGUMENT, "The job asks for TAESD. Name its file as `taesd`."));
  }
  require(options.taesd ? "taesd" : "decoder");
  if (options.vae) require("decoder");
  read_training(main, options.prediction, note);
}

void Checkpoint::require(const std::string& network) const {
  if (const auto found = lacking_.find(network); found != lacking_.end()) throw found->second;
}

void Checkpoint::bind(const std::string& network, const TensorFile& file, const NumberType* quantised) try {
  const Index number = bundle_.network(network);
  const std::string& title = bundle_.networks[number].title;
  const std::optional<std::string> prefix = best_prefix(bundle_, number, file);
  if (!prefix && network != "unet") {
    fail(IMPASTO_UNSUPPORTED, {file.file.name(), " holds no ", title, ". Name a file that does."});
  }
  for (Index index = 0; index < length(sources); ++index) {
    const Tensor& tensor = bundle_.tensors[index];
    if (tensor.network != number) continue;
    const Match found = match(tensor, file, prefix.value_or(""));
    if (!found.stored && tensor.optional) continue;
    if (!found.stored) refuse(bundle_, file, joined({"its ", title, " lacks ", tensor.name}));
    const std::string key = *prefix + found.key->key, module = key.substr(0, key.rfind('.') + 1);
    const bool scaled = file.find(module + "weight_scale") || file.find(module + "scale_weight");
    if (!found.stored->type || found.stored->type_name[0] == 'I' || scaled) {
      fail(IMPASTO_UNSUPPORTED, {file.file.name(), " stores ", key, " as ", scaled ? "scaled " : "",
                                 excerpt(found.stored->type_name), ", which is not supported. Use a float16 file."});
    }
    const std::optional<StoredMatrix> matrix = as_matrix(tensor, found, file.file);
    if (!matrix) refuse(bundle_, file, joined({key, " is ", listed(found.stored->shape), ", which is another shape"}));
    sources[index] = {*matrix, type_to_pack(tensor, *matrix, quantised), {}};
  }
} catch (const Error& error) {
  lacking_.emplace(network, error);
}

void Checkpoint::read_training(const TensorFile& file, std::int32_t prediction, const Notify& note) {
  const Json& settings = bundle_.settings;
  if (file.find("edm_mean") || file.find("edm_vpred.sigma_max")) {
    fail(IMPASTO_UNSUPPORTED, {name, " is an EDM model (Playground 2.5, CosXL), which is not supported. Use another."});
  }
  const Index first_filter = bundle_.tensor_named_by(settings["first_filter"]);
  training.inpaints = sources[first_filter].stored.columns == bundle_.tensors[first_filter].shape.columns();
  training.embeds_cfg_scale = sources[bundle_.tensor_named_by(settings["guidance_matrix"])].stored.file;
  training.latent_scale = float(settings["latent_scale"].number());
  training.zero_empty_negative = settings["zero_empty_negative"].number() != 0;
  training.predicts_v = prediction ? prediction == IMPASTO_PREDICTION_V : seems_to_predict_v(file, note);
  training.zero_terminal_snr = file.find("ztsnr");
  try {
    read_record(file);
  } catch (const Damage&) {
    fail(IMPASTO_DAMAGED_FILE, {name, " is damaged: its impasto.model makes no sense. Convert the original again."});
  }
}

// The clues rank as in families/sd/clues.py.
bool Checkpoint::seems_to_predict_v(const TensorFile& file, const Notify& note) const {
  const std::string configured = configured_prediction(file.file.path());
  const std::string named = configured.empty() ? named_prediction(name) : "";
  const std::string stated = !configured.empty() ? configured : !named.empty() ? named : stated_prediction(file);
  if (file.find("v_pred") && configured.empty() && named != "flow") return true;
  if (named == "v") note("Guessed from the file name that the model predicts v. If not, set `prediction`.");
  if (stated == "v" || stated == "eps") return stated == "v";
  if (!stated.empty()) {
    fail(IMPASTO_UNSUPPORTED, {name, " seems to predict ", excerpt(stated),
                               ", and the library runs only eps and v. If it is one of those, set `prediction`."});
  }
  const Json* const clue = bundle_.settings.find("v_clue");
  // SD 2's inpainting model predicts epsilon, and so does SD-Turbo, the one SD 2 that the SGM code saved.
  if (!clue || training.inpaints || file.key_with("conditioner.")) return false;
  const bool v = spread_of(sources[bundle_.tensor_named_by((*clue)["tensor"])].stored) > (*clue)["spread"].number();
  note(joined({"SD 2 files do not say what they predict; the weights suggest ", v ? "v" : "eps",
               ". If pictures come out brown or as noise, set `prediction` to the other."}));
  return v;
}

// What `impasto convert` records of a model, beyond its tensors.
void Checkpoint::read_record(const TensorFile& file) {
  const std::string version = file.metadata_at("impasto.format");
  if (version.empty()) return;
  if (version != "1") {
    fail(IMPASTO_UNSUPPORTED, {name, " is in Impasto's format ", excerpt(version), ". Upgrade the library."});
  }
  const Json record = Json::parse(file.metadata_at("impasto.model"));
  for (const Json& section : bundle_.settings["record"].items()) {
    for (const Json& assumed : section.items()) {
      const Json* const own = record.find(section.key()) ? record[section.key()].find(assumed.key()) : nullptr;
      if (own && !own->same_scalar(assumed)) {
        refuse(bundle_, file, joined({"it records another ", assumed.key(), " for its ", section.key()}));
      }
    }
  }
  if (const Json* const trained = record.find("training")) {
    if (const Json* scale = trained->find("latent_scale")) training.latent_scale = float(scale->number());
    if (const Json* zero = trained->find("zero_empty_negative")) training.zero_empty_negative = zero->number() != 0;
  }
}

}  // namespace impasto
