// What tests/library cannot reach through impasto-run. It gives the files, and judges what this prints.
//
//     library_tests contract BUNDLE CHECKPOINT           the header's promises about arguments, structs and threads
//     library_tests jobs BUNDLE CHECKPOINT LORA CACHE COUNT CAP DEVICE
//                                                         jobs that are cancelled at random, and one that is not
//     library_tests files CACHE DEVICE < CASES            a job for each line of BUNDLE, CHECKPOINT and LORA, with tabs
//     library_tests tokens BUNDLE FILE                    the chunks of each prompt in FILE, which end in zero bytes
//     library_tests decode|encode TYPE FROM TO            converts a file of numbers
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "impasto.h"
#include "library/file.h"
#include "library/number_types.h"
#include "library/prompt.h"

using namespace impasto;

namespace {

#define CHECK(holds) ((holds) ? void() : stop(__LINE__, #holds))

void stop(int line, const char* what) {
  std::fprintf(stderr, "library.cpp:%d: %s does not hold. The last error: %s\n", line, what, impasto_last_error());
  std::exit(1);
}

// A model and a quick job for it.
struct Session {
  Session(const char* checkpoint, const char* cache = nullptr, std::int32_t device = 0) {
    impasto_model_options_init(&options, sizeof options);
    impasto_job_init(&job, sizeof job);
    impasto_lora_init(&lora, sizeof lora);
    options.checkpoint = checkpoint, options.cache_folder = cache, options.threads = 2, options.device = device;
    job.prompt = "a (red) circle", job.steps = 2, job.user = this, job.loras = &lora;
  }
  ~Session() { impasto_model_free(model); }

  // The model has to outlive its bundle.
  impasto_status open(const char* path) {
    impasto_bundle* bundle = nullptr;
    impasto_status status = impasto_bundle_open(path, &bundle);
    std::int32_t width = 0, height = 0;
    impasto_bundle_size(bundle, 0, &width, &height);
    pixels.resize(std::size_t(3 * width * height));
    if (!status) status = impasto_model_open(bundle, &options, &model);
    impasto_bundle_free(bundle);
    return status;
  }

  impasto_status draw() { return impasto_generate(model, &job, pixels.data(), pixels.size()); }

  impasto_model_options options;
  impasto_job job;
  impasto_lora lora;
  impasto_model* model = nullptr;
  Bytes pixels;
  impasto_cancel_token* token = nullptr;
  int events = 0, cancel_at = 0;
};

void check_arguments(Session& own, const char* path) {
  impasto_bundle* bundle = nullptr;
  impasto_model* model = own.model;
  CHECK(impasto_bundle_open(nullptr, &bundle) == IMPASTO_INVALID_ARGUMENT);
  CHECK(impasto_bundle_open(path, nullptr) == IMPASTO_INVALID_ARGUMENT);
  CHECK(impasto_model_open(nullptr, &own.options, &model) == IMPASTO_INVALID_ARGUMENT && !model);
  CHECK(impasto_generate(nullptr, &own.job, own.pixels.data(), own.pixels.size()) == IMPASTO_INVALID_ARGUMENT);
  CHECK(impasto_generate(own.model, nullptr, own.pixels.data(), own.pixels.size()) == IMPASTO_INVALID_ARGUMENT);
  CHECK(impasto_generate(own.model, &own.job, own.pixels.data(), own.pixels.size() - 1) == IMPASTO_INVALID_ARGUMENT);
  CHECK(impasto_job_memory(own.model, &own.job, nullptr) == IMPASTO_INVALID_ARGUMENT);
  impasto_bundle_free(nullptr), impasto_model_free(nullptr), impasto_cancel(nullptr),
      impasto_cancel_token_free(nullptr);

  const Bytes data = File(path).read_all(1 << 28);
  std::int32_t width = 0;
  CHECK(!impasto_bundle_open_memory(data.data(), data.size(), &bundle));
  CHECK(impasto_bundle_size(bundle, 0, &width, nullptr) && width && !impasto_bundle_size(bundle, 99, &width, nullptr));
  CHECK(starts_with(impasto_bundle_family(bundle), "SD"));
  impasto_bundle_free(bundle);
}

// An earlier release's struct is shorter, and a later one's is longer.
void check_growth(Session& own, const Bytes& expected) {
  const auto draw = [&](const void* job) {
    return impasto_generate(own.model, static_cast<const impasto_job*>(job), own.pixels.data(), own.pixels.size());
  };
  constexpr std::size_t kShorter = offsetof(impasto_job, rng);
  void* const shorter = std::malloc(kShorter);  // so that a sanitizer sees any access beyond it
  impasto_job_init(static_cast<impasto_job*>(shorter), kShorter);
  std::memcpy(static_cast<char*>(shorter) + 8, reinterpret_cast<char*>(&own.job) + 8, kShorter - 8);
  CHECK(!draw(shorter) && own.pixels == expected);
  std::free(shorter);

  struct {
    impasto_job job;
    std::int64_t later;
  } longer{own.job, 0};
  longer.job.struct_size = sizeof longer;
  CHECK(!draw(&longer) && own.pixels == expected);
  longer.later = 1;
  CHECK(draw(&longer) == IMPASTO_UNSUPPORTED);
  longer.job.struct_size = 0;
  CHECK(draw(&longer) == IMPASTO_INVALID_ARGUMENT);
}

void check_contract(char** words) {
  Session own(words[1]);
  CHECK(!own.open(words[0]) && !own.draw());
  const Bytes expected = own.pixels;
  check_arguments(own, words[0]);
  check_growth(own, expected);

  own.job.on_progress = [](void* user, std::int32_t stage, std::int32_t done, std::int32_t) {
    Session& session = *static_cast<Session*>(user);
    if (stage != IMPASTO_STAGE_SAMPLING || done != 1) return;
    CHECK(session.draw() == IMPASTO_BUSY);
    std::thread([&] {
      CHECK(!*impasto_last_error() && impasto_model_release_memory(session.model) == IMPASTO_BUSY);
      impasto_cancel(session.token);
    }).join();
  };
  own.job.cancel = own.token = impasto_cancel_token_new(), own.job.seed = 1;
  CHECK(own.draw() == IMPASTO_CANCELLED && own.pixels == expected);
  impasto_cancel_token_free(own.token);

  own.job.cancel = nullptr, own.job.seed = 0;
  own.job.on_progress = [](void*, std::int32_t, std::int32_t, std::int32_t) { throw 1; };
  CHECK(own.draw() == IMPASTO_INTERNAL_ERROR);
  own.job.on_progress = nullptr;
  CHECK(!impasto_model_release_memory(own.model) && !own.draw() && own.pixels == expected);
}

// Pages and open files, which LeakSanitizer does not see. They are zero where there is no /proc.
void print_resources() {
  long pages = 0, resident = 0, files = 0;
  if (std::FILE* const file = std::fopen("/proc/self/statm", "r")) {
    CHECK(std::fscanf(file, "%ld %ld", &pages, &resident) == 2);
    std::fclose(file);
  }
  for (Index number = 0; number < 256; ++number) files += size_or_zero(joined({"/proc/self/fd/", number})) > 0;
  std::printf("%ld %ld %ld\n", pages, resident, files);
}

void run_cancelled_job(Session& own, int index) {
  own.job.cancel = own.token = impasto_cancel_token_new();
  own.job.lora_count = index % 3 == 0, own.job.seed = std::uint64_t(index);
  own.events = 0, own.cancel_at = 1 + std::rand() % own.cancel_at;
  std::thread other;
  if (index % 2) {  // from another thread, in the middle of a layer or of a streamed weight
    const std::chrono::microseconds delay(std::rand() % 30000);
    other = std::thread([&own, delay] { std::this_thread::sleep_for(delay), impasto_cancel(own.token); });
  }
  CHECK(own.draw() <= IMPASTO_CANCELLED);
  if (other.joinable()) other.join();
  impasto_cancel_token_free(own.token);
  own.job.cancel = own.token = nullptr, own.job.lora_count = 0, own.job.seed = 0;
}

void run_jobs(char** words) {
  Session own(words[1], words[3], std::atoi(words[6]));
  own.lora.path = words[2], own.options.max_memory = std::uint64_t(std::atoll(words[5]));
  own.job.on_progress = [](void* user, std::int32_t, std::int32_t, std::int32_t) {
    Session& session = *static_cast<Session*>(user);
    if (++session.events == session.cancel_at) impasto_cancel(session.token);
  };
  CHECK(!own.open(words[0]) && !own.draw());
  const Bytes expected = own.pixels;
  const int events = own.events, count = std::atoi(words[4]);
  for (int index = 0; index < count; ++index) {
    own.cancel_at = events;
    run_cancelled_job(own, index);
    if (index % 5 == 4) CHECK(!impasto_model_release_memory(own.model)), print_resources();
  }
  CHECK(!own.draw() && own.pixels == expected);
}

void run_files(char** words) {
  for (char bundle[4096], checkpoint[4096], lora[4096];
       std::scanf(" %4095[^\t]\t%4095[^\t]\t%4095[^\n]", bundle, checkpoint, lora) == 3;) {
    Session own(checkpoint, words[0], std::atoi(words[1]));
    own.options.max_memory = 512 << 20, own.options.threads = own.job.steps = 1;
    own.lora.path = lora, own.job.lora_count = std::strcmp(lora, "-") != 0;
    impasto_status status = own.open(bundle);
    if (!status) status = own.draw();
    std::printf("%d %s\n", status, status ? excerpt(impasto_last_error()).c_str() : "");
    std::fflush(stdout);
  }
}

void print_tokens(char** words) {
  const Tokenizer tokenizer{Bundle(File(words[0]).read_all(1 << 28))};
  const Bytes all = File(words[1]).read_all(1 << 28);
  for (const char* text = reinterpret_cast<const char*>(all.data()); text < reinterpret_cast<const char*>(&all.back());
       text += std::strlen(text) + 1) {
    try {
      for (const Chunk& chunk : parse_prompt(tokenizer, text).chunks) {
        for (const auto& [token, weight] : chunk) std::printf("%d %.17g,", int(token), weight);
        std::printf(";");
      }
    } catch (const Error&) {
      std::printf("refused");
    }
    std::printf("\n");
  }
}

void convert(char** words, bool encodes) {
  const NumberType& type = *type_named(words[0]);
  Bytes from = File(words[1]).read_all(1 << 28);
  const Index blocks = length(from) / (encodes ? 4 * type.elements : type.bytes);
  Bytes to(std::size_t(blocks * (encodes ? type.bytes : 4 * type.elements)));
  if (encodes) type.encode(reinterpret_cast<const float*>(from.data()), blocks, to.data());
  if (!encodes) type.decode(from.data(), blocks, reinterpret_cast<float*>(to.data()));
  CHECK(try_replace(words[2], to));
}

}  // namespace

int main(int count, char** words) {
  const auto is = [&](const char* mode, int arguments) {
    return count == 2 + arguments && !std::strcmp(words[1], mode);
  };
  if (is("contract", 2)) return check_contract(words + 2), 0;
  if (is("jobs", 7)) return run_jobs(words + 2), 0;
  if (is("files", 2)) return run_files(words + 2), 0;
  if (is("tokens", 2)) return print_tokens(words + 2), 0;
  if (is("decode", 3) || is("encode", 3)) return convert(words + 2, words[1][0] == 'e'), 0;
  return 2;
}
