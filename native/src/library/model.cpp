#include "library/model.h"

#include <algorithm>
#include <cmath>

#include "library/lora.h"

namespace impasto {
namespace {

constexpr Index kMaxThreads = 1024, kMaxLoras = 64, kMaxStrength = 1000;
constexpr Index kCodeBytes = 10 << 20;   // the library's code and tables, threads' stacks, and the allocator's slack
constexpr Index kTensorBytes = 3 << 10;  // a tensor's names and places, in the bundle and in its file's header

Index thread_count_of(const impasto_model_options& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(IMPASTO_INVALID_ARGUMENT, {"Cannot use ", options.threads, " threads. Pass 1 to ", kMaxThreads, ", or 0."});
  }
  return options.threads ? options.threads : std::clamp<Index>(std::thread::hardware_concurrency(), 1, kMaxThreads);
}

std::string cache_folder_of(const impasto_model_options& options) {
  if (options.cache_folder && *options.cache_folder) {
    require_folder(options.cache_folder);
    return options.cache_folder;
  }
  if (options.device == IMPASTO_DEVICE_OPENCL) {
    fail(IMPASTO_INVALID_ARGUMENT, {"OpenCL needs a folder for its kernels and its crash marker. Set `cache_folder`."});
  }
  return "";
}

}  // namespace

Model::Model(std::shared_ptr<const Bundle> opened, const impasto_model_options& options)
    : bundle(std::move(opened)),
      note([on_note = options.on_note, user = options.user](const std::string& text) {
        if (on_note) on_note(user, text.c_str());
      }),
      cap(options.max_memory ? Index(std::min<std::uint64_t>(options.max_memory, kUnlimited)) : kUnlimited),
      checkpoint(*bundle, options, note),
      tokenizer(*bundle),
      sources(checkpoint.sources),
      cpu(thread_count_of(options), options.int8, cache_folder_of(options)) {
  const Index threads = cpu.threads;
  cpu_name_ = joined({"CPU (", cpu.isa().name, ", ", threads, threads > 1 ? " threads)" : " thread)"});
  if (options.device == IMPASTO_DEVICE_OPENCL) open_opencl(options);
  if (options.int8 && (opencl || !cpu.isa().int8)) {
    note(joined({device_name(), " has no int8 kernels, so it runs in float32."}));
  }
}

void Model::open_opencl(const impasto_model_options& options) try {
  opencl = std::make_unique<OpenClBackend>(*bundle, options, note);
  opencl_name_ = joined({"OpenCL (", opencl->name(), ")"}), runs_opencl_ = true;
} catch (const DriverError& error) {
  fall_back(error);
}

void Model::fall_back(const DriverError& error) {
  const bool goes_on = opencl && opencl->use_plain_kernels();
  if (!goes_on) {
    store.clear();
    opencl.reset(), runs_opencl_ = false;
  }
  note(joined({"OpenCL failed: ", error.what(), ". ", goes_on ? "Its plain kernels take" : "The CPU takes", " over."}));
}

void Model::use_loras(const std::vector<impasto_lora>& loras) {
  if (length(loras) > kMaxLoras) fail(IMPASTO_INVALID_ARGUMENT, {"A job takes at most ", kMaxLoras, " LoRAs."});
  std::string key;
  for (const impasto_lora& use : loras) {
    if (!use.path || !(std::abs(use.strength) <= kMaxStrength && std::abs(use.text_strength) <= kMaxStrength)) {
      fail(IMPASTO_INVALID_ARGUMENT, {"A LoRA needs a path, and strengths within ", kMaxStrength, " of zero."});
    }
    const File file(use.path);
    key += joined({use.path, "\n", file.size(), " ", file.modified(), " ", Index(use.strength * 1e12), " ",
                   Index(use.text_strength * 1e12), "\n"});
  }
  if (key == loras_key_) return;

  std::list<TensorFile> files;
  Sources patched = checkpoint.sources;
  for (const impasto_lora& use : loras) apply_lora(*bundle, files.emplace_back(use.path), use, patched, note);
  const auto changes = [&](Index tensor) {
    return !sources[tensor].patches.empty() || !patched[tensor].patches.empty();
  };
  for (auto each = store.begin(); each != store.end();) {
    const std::vector<Index>& tensors = bundle->weights[each->first.second].tensors;
    each = std::any_of(tensors.begin(), tensors.end(), changes) ? store.erase(each) : std::next(each);
  }
  encodings.clear();
  sources = std::move(patched), lora_files_ = std::move(files), loras_key_ = std::move(key);
}

void Model::release_memory() { store.clear(), encodings.clear(); }

Index Model::reserve_bytes() const {
  Index tensors = length(bundle->tensors);
  for (const TensorFile& file : lora_files_) tensors += length(file.tensors) / 4;
  const Index threads = 1 + cpu.threads;  // one more streams weights
  const Index driver_bytes = opencl ? OpenClBackend::kDriverBytes : 0;
  return kCodeBytes + bundle->archive.bytes() + kTensorBytes * tensors + threads * kScratchBytes +
         WeightReader::kBytes + driver_bytes;
}

}  // namespace impasto
