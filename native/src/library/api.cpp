// impasto.h's functions. No exception passes them.
#include <algorithm>
#include <new>
#include <system_error>

#include "library/job.h"
#include "runtime/commands.h"

using namespace impasto;

struct impasto_bundle {
  std::shared_ptr<const Bundle> own;
};

struct impasto_model {
  impasto_model(const impasto_bundle& bundle, const impasto_model_options& options) : own(bundle.own, options) {}
  Model own;
  std::atomic<bool> busy{false};
};

namespace {

constexpr Index kMaxBundleBytes = Index{256} << 20;

thread_local char last_error[2048];  // with no destructor, so that the library can be unloaded

// It allocates nothing, since memory may have run out. A cut leaves no half of a character.
impasto_status remember(impasto_status status, std::initializer_list<const char*> parts) {
  std::size_t used = 0;
  for (const char* const part : parts) {
    std::size_t count = std::min(std::strlen(part), sizeof last_error - 1 - used);
    while (count && (part[count] & 0xc0) == 0x80) --count;
    std::memcpy(last_error + used, part, count);
    used += count;
  }
  last_error[used] = 0;
  return status;
}

template <class Call>
impasto_status guarded(Call call) noexcept {
  constexpr const char *kDamaged = "The bundle is damaged: ", *kExportAgain = ". Export it again.";
  try {
    call();
    return IMPASTO_OK;
  } catch (const Error& error) {
    return remember(error.status, {error.what()});
  } catch (const Damage& damage) {
    return remember(IMPASTO_DAMAGED_FILE, {kDamaged, damage.what(), kExportAgain});
  } catch (const CommandError& damage) {
    return remember(IMPASTO_DAMAGED_FILE, {kDamaged, damage.what(), kExportAgain});
  } catch (const std::bad_alloc&) {
    return remember(IMPASTO_OUT_OF_MEMORY, {"Memory ran out. Set max_memory to what is really free."});
  } catch (const std::system_error& error) {
    return remember(IMPASTO_OUT_OF_MEMORY, {"The system refused a thread (", error.what(), "). Use fewer threads."});
  } catch (const std::exception& error) {
    return remember(IMPASTO_INTERNAL_ERROR, {"The library failed: ", error.what(), "."});
  } catch (...) {
    return remember(IMPASTO_INTERNAL_ERROR, {"A callback threw an exception."});
  }
}

void require_given(const void* pointer, const char* name) {
  if (!pointer) fail(IMPASTO_INVALID_ARGUMENT, {"The argument `", name, "` is NULL."});
}

void set_defaults(impasto_model_options&) {}
void set_defaults(impasto_lora& lora) { lora.strength = lora.text_strength = 1; }
void set_defaults(impasto_job& job) {
  job.cfg_scale = 7, job.strength = 0.75, job.steps = 20, job.clip_skip = job.preview_every = 1;
}

// The caller's struct may be an earlier release's, which is shorter, or a later one's.
template <class Options>
void initialise(Options* given, std::size_t size) {
  if (!given) return;
  Options own{};
  set_defaults(own);
  own.struct_size = size;
  std::memset(given, 0, size);
  std::memcpy(given, &own, std::min(size, sizeof own));
}

template <class Options>
Options completed(const Options* given, const char* name) {
  require_given(given, name);
  const std::size_t size = given->struct_size;
  if (size < 2 * sizeof(void*) || size % sizeof(void*) || size > 4096) {
    fail(IMPASTO_INVALID_ARGUMENT, {"The struct_size of `", name, "` is wrong. Fill it in by its _init function."});
  }
  const char* const bytes = reinterpret_cast<const char*>(given);
  if (size > sizeof(Options) && std::any_of(bytes + sizeof(Options), bytes + size, [](char each) { return each; })) {
    fail(IMPASTO_UNSUPPORTED, {"A field of `", name, "` is set that this library does not know. Upgrade the library."});
  }
  Options own{};
  set_defaults(own);
  std::memcpy(&own, given, std::min(size, sizeof own));
  return own;
}

std::vector<impasto_lora> loras_of(const impasto_job& job) {
  std::vector<impasto_lora> loras;
  for (const impasto_lora* each = job.loras; loras.size() < job.lora_count;) {
    loras.push_back(completed(each, "loras"));
    each = reinterpret_cast<const impasto_lora*>(reinterpret_cast<const char*>(each) + each->struct_size);
  }
  return loras;
}

// Calls `call` with the model to itself.
template <class Call>
impasto_status with_model(impasto_model* model, Call call) {
  if (model && model->busy.exchange(true)) {
    return remember(IMPASTO_BUSY, {"The model is in another call. Wait for that, or open a second model."});
  }
  const impasto_status status = guarded([&] { require_given(model, "model"), call(model->own); });
  if (model) model->busy = false;
  return status;
}

template <class Read>
impasto_status open_bundle(impasto_bundle** bundle, Read read) {
  return guarded([&] {
    require_given(bundle, "bundle");
    *bundle = nullptr;
    *bundle = new impasto_bundle{std::make_shared<const Bundle>(read())};
  });
}

}  // namespace

const char* impasto_last_error(void) { return last_error; }

impasto_status impasto_bundle_open(const char* path, impasto_bundle** bundle) {
  return open_bundle(bundle, [&] { return require_given(path, "path"), File(path).read_all(kMaxBundleBytes); });
}

impasto_status impasto_bundle_open_memory(const void* data, size_t bytes, impasto_bundle** bundle) {
  return open_bundle(bundle, [&] {
    require_given(data, "data");
    expect(bytes <= kMaxBundleBytes, "it is far too large");
    return Bytes(static_cast<const std::uint8_t*>(data), static_cast<const std::uint8_t*>(data) + bytes);
  });
}

void impasto_bundle_free(impasto_bundle* bundle) { delete bundle; }

const char* impasto_bundle_family(const impasto_bundle* bundle) { return bundle ? bundle->own->family.c_str() : ""; }

int32_t impasto_bundle_size(const impasto_bundle* bundle, int32_t index, int32_t* width, int32_t* height) {
  if (!bundle || index < 0 || index >= length(bundle->own->sizes)) return 0;
  if (width) *width = int32_t(bundle->own->sizes[index].width);
  if (height) *height = int32_t(bundle->own->sizes[index].height);
  return 1;
}

void impasto_model_options_init(impasto_model_options* options, size_t size) { initialise(options, size); }
void impasto_lora_init(impasto_lora* lora, size_t size) { initialise(lora, size); }
void impasto_job_init(impasto_job* job, size_t size) { initialise(job, size); }

impasto_status impasto_model_open(const impasto_bundle* bundle, const impasto_model_options* options,
                                  impasto_model** model) {
  return guarded([&] {
    require_given(model, "model");
    *model = nullptr;
    require_given(bundle, "bundle");
    const impasto_model_options own = completed(options, "options");
    if (uint32_t(own.prediction) > IMPASTO_PREDICTION_V || uint32_t(own.device) > IMPASTO_DEVICE_OPENCL ||
        uint32_t(own.opencl_kernels) > IMPASTO_KERNELS_PLAIN) {
      fail(IMPASTO_INVALID_ARGUMENT, {"The prediction, device or opencl_kernels is none of the header's constants."});
    }
    *model = new impasto_model(*bundle, own);
  });
}

void impasto_model_free(impasto_model* model) { delete model; }

impasto_status impasto_model_release_memory(impasto_model* model) {
  return with_model(model, [](Model& own) { own.release_memory(); });
}

const char* impasto_model_device(const impasto_model* model) { return model ? model->own.device_name() : ""; }

impasto_cancel_token* impasto_cancel_token_new(void) { return new (std::nothrow) impasto_cancel_token; }

void impasto_cancel(impasto_cancel_token* token) {
  if (token) token->cancelled = true;
}

void impasto_cancel_token_free(impasto_cancel_token* token) { delete token; }

impasto_status impasto_job_memory(impasto_model* model, const impasto_job* job, uint64_t* bytes) {
  return with_model(model, [&](Model& own) {
    const impasto_job whole = completed(job, "job");
    require_given(bytes, "bytes");
    own.use_loras(loras_of(whole));
    *bytes = uint64_t(JobPlan(own, whole).peak_bytes());
  });
}

impasto_status impasto_generate(impasto_model* model, const impasto_job* job, uint8_t* pixels, size_t bytes) {
  return with_model(model, [&](Model& own) {
    const impasto_job whole = completed(job, "job");
    require_given(pixels, "pixels");
    own.use_loras(loras_of(whole));
    for (;;) {
      try {
        const JobPlan plan(own, whole);
        if (const Index needed = 3 * plan.size.width * plan.size.height; bytes < size_t(needed)) {
          fail(IMPASTO_INVALID_ARGUMENT, {"A picture of ", plan.size.name(), " needs room for ", needed, " bytes."});
        }
        for (const std::string& note : plan.notes) own.note(note);
        const Bytes picture = run_job(own, plan);
        return void(std::memcpy(pixels, picture.data(), picture.size()));
      } catch (const DriverError& error) {
        own.fall_back(error);
      }
    }
  });
}
