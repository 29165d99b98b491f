#include "library/opencl_backend.h"

#include <algorithm>
#include <cmath>

namespace impasto {
namespace {

// A phone ends apps in mid-job for many reasons, so one such death is not held against the driver.
constexpr Index kDeathsWhileRunning = 3;
constexpr Index kFlushesPerWait = 16;  // waiting keeps the queue short, so that a cancel is felt
constexpr const char* kRetry = "; `retry_opencl` tries it again";

Index padded(Index outputs) { return (outputs + 3) / 4 * 4; }

class DeviceMemory final : public Memory {
 public:
  DeviceMemory(const OpenClDriver& driver, Index size) : Memory(size), buffer(driver.allocate(size)), driver_(driver) {}
  // Launches keep their buffers alive, and the next phase counts on the room.
  ~DeviceMemory() override { driver_.api.Finish(driver_.queue()); }

  void write(Index offset, const void* from, Index count) override {
    driver_.check(driver_.api.EnqueueWriteBuffer(driver_.queue(), buffer.get(), 1, offset, count, from, 0, {}, {}),
                  "writing");
  }
  void read(Index offset, void* to, Index count) override {
    driver_.check(driver_.api.EnqueueReadBuffer(driver_.queue(), buffer.get(), 1, offset, count, to, 0, {}, {}),
                  "running");
  }

  const OpenClDriver::Owned buffer;

 private:
  const OpenClDriver& driver_;
};

struct LinkedLaunch {
  struct Argument {
    cl::Handle buffer;  // null for a scalar
    cl::Uint value;
  };
  cl::Handle kernel;
  Index threads, groups;
  double flops;
  std::vector<Argument> arguments;
};

class OpenClRoutine final : public LinkedRoutine {
 public:
  OpenClRoutine(const OpenClDriver& driver, std::vector<LinkedLaunch> launches)
      : driver_(driver), api_(driver.api), launches_(std::move(launches)) {}

  void run(const std::function<void(Index)>& before) override {
    for (Index step = 0; step < length(launches_); ++step) {
      before(step);
      set_arguments(launches_[step]);
      enqueue(launches_[step]);
    }
    driver_.check(api_.Flush(driver_.queue()), "running");
  }

 private:
  void set_arguments(const LinkedLaunch& launch) const {
    cl::Uint index = 0;
    for (const auto& [buffer, value] : launch.arguments) {
      if (buffer) driver_.check(api_.SetKernelArg(launch.kernel, index++, sizeof buffer, &buffer), "setting arguments");
      driver_.check(api_.SetKernelArg(launch.kernel, index++, sizeof value, &value), "setting arguments");
    }
  }

  // What lies between two flushes is one job to a driver's watchdog, so long launches are cut up.
  void enqueue(const LinkedLaunch& launch) {
    const Index parts = std::max<Index>(1, Index(std::ceil(launch.flops / driver_.flops_per_launch)));
    for (Index first = 0, step = (launch.groups + parts - 1) / parts; first < launch.groups; first += step) {
      const Index count = std::min(step, launch.groups - first);
      const double flops = launch.flops * double(count) / double(launch.groups);
      if ((unflushed_ += flops) > driver_.flops_per_launch) {
        driver_.check((++flushes_ % kFlushesPerWait ? api_.Flush : api_.Finish)(driver_.queue()), "running");
        unflushed_ = flops;
      }
      const cl::Size offset = first * launch.threads, size = count * launch.threads, group = launch.threads;
      driver_.check(api_.EnqueueNDRangeKernel(driver_.queue(), launch.kernel, 1, first ? &offset : nullptr, &size,
                                              &group, 0, {}, {}),
                    "starting a kernel");
    }
  }

  const OpenClDriver& driver_;
  const cl::Functions& api_;
  const std::vector<LinkedLaunch> launches_;
  double unflushed_ = 0;
  Index flushes_ = 0;
};

// Rows of `lines` items become columns `step` apart in [taps][inputs or their bytes][`width` outputs].
template <class Item>
void transpose(const std::uint8_t* rows, Index count, Index lines, Index taps, std::uint8_t* to, Index step,
               Index width) {
  constexpr Index kBand = 32;  // rows that are transposed together, so that the cache holds a line of each
  for (Index first = 0; first < count; first += kBand) {
    for (Index line = 0; line < lines; ++line) {
      Item* const own = reinterpret_cast<Item*>(to) + (line % taps * (lines / taps) + line / taps) * width;
      for (Index row = first; row < std::min(first + kBand, count); ++row) {
        own[row * step] = reinterpret_cast<const Item*>(rows)[row * lines + line];
      }
    }
  }
}

}  // namespace

std::vector<Launch> read_launches(const std::uint8_t* list, Index bytes) {
  ByteReader reader(list, bytes);
  const auto next = [&](Index least, Index most) {
    const Index word = Index(reader.number(8));
    expect(word >= least && word <= most, "a launch makes no sense");
    return word;
  };
  std::vector<Launch> launches;
  while (reader.left()) {
    Launch own{next(0, 1 << 16), next(Launch::kNoTrial, 1 << 16), next(1, INT32_MAX), next(0, kUnlimited), {}};
    own.arguments.resize(std::size_t(next(0, 128)));
    for (Launch::Argument& each : own.arguments) each = {next(Launch::kScalar, 1 << 20), next(0, kUnlimited)};
    launches.push_back(std::move(own));
  }
  return launches;
}

OpenClBackend::OpenClBackend(const Bundle& bundle, const impasto_model_options& options, const Notify& note) {
  if (!bundle.archive.has("kernels.json")) throw DriverError("the bundle was exported without it");
  sources_ = Json::parse(bundle.archive.read("kernels.json"));
  const std::string library = options.opencl_library ? options.opencl_library : "";
  const std::string loading = joined({options.cache_folder, "/opencl-", digest(library), "-loading"});
  if (CrashMarker::count(loading, options.retry_opencl)) {
    throw DriverError(joined({"the app ended the last time that the driver was loaded", kRetry}));
  }
  {
    const CrashMarker marker(loading, true);
    driver_ = std::make_unique<OpenClDriver>(options.opencl_library, options.cache_folder);
    nothing_ = driver_->allocate(16);
  }
  kernel_set_ = "plain";
  const bool plain_is_sound = !has_crashed(options.retry_opencl), automatic = !options.opencl_kernels;
  if (automatic ? !driver_->is_cpu : options.opencl_kernels == IMPASTO_KERNELS_TILED) {
    kernel_set_ = "tiled", may_use_plain_ = automatic && plain_is_sound;
  }
  if (!has_crashed(options.retry_opencl)) return;
  const std::string cause = joined({"the app ended the last time that it used the ", kernel_set_, " kernels", kRetry});
  if (!use_plain_kernels()) throw DriverError(cause);
  note(joined({"OpenCL failed: ", cause, ". Its plain kernels take over."}));
}

bool OpenClBackend::has_crashed(bool forget) const {
  const Index testing = CrashMarker::count(marker_file("testing"), forget);
  return CrashMarker::count(marker_file("running"), forget) >= kDeathsWhileRunning || testing;
}

bool OpenClBackend::use_plain_kernels() {
  if (!may_use_plain_) return false;
  kernel_set_ = "plain", may_use_plain_ = false;
  return true;
}

cl::Handle OpenClBackend::kernel(Index variant, const NumberType* type) {
  if (const auto found = kernels_.find({variant, type}); found != kernels_.end()) return found->second.get();
  const Json& own = sources_["variants"].at(variant);
  const std::string& function = own["kernel"].text();
  const std::string source =
      joined({own["defines"].text(), "#define ROLLED ", driver_->is_cpu ? "1\n" : "0\n",
              type ? sources_["weight_types"][type->packed_name].text() : "", sources_["bodies"][function].text()});
  return kernels_.emplace(std::pair(variant, type), driver_->build(source, function, threads_of(variant)))
      .first->second.get();
}

std::unique_ptr<Memory> OpenClBackend::allocate(Index bytes) { return std::make_unique<DeviceMemory>(*driver_, bytes); }

Index OpenClBackend::packed_bytes(const Weight& weight, const NumberType& type) const {
  return padded(weight.end - weight.first) * type.bytes_of(weight.shape.columns());
}

// As backends/opencl/packing.py lays it out. A gated weight has each value's output beside its gate's.
void OpenClBackend::pack(const Weight& weight, WeightReader& reader, std::uint8_t* to) const {
  const NumberType& type = reader.type_of(weight);
  const Index outputs = weight.end - weight.first, halves = 1 + weight.gated, item = type.elements > 1 ? 1 : type.bytes;
  const Index lines = type.bytes_of(weight.shape.columns()) / item, taps = type.elements > 1 ? 1 : weight.shape.taps;
  const auto move = item == 1   ? transpose<std::uint8_t>
                    : item == 2 ? transpose<std::uint16_t>
                                : transpose<std::uint32_t>;
  if (outputs % 4) std::memset(to, 0, packed_bytes(weight, type));
  for (Index half = 0; half < halves; ++half) {
    const Index start = (half * weight.shape.rows + weight.first) / halves;
    for (Index first = 0, run = reader.run_rows(weight); first < outputs / halves; first += run) {
      const Index count = std::min(run, outputs / halves - first);
      const std::uint8_t* const rows = reader.rows(weight, start + first, count);
      move(rows, count, lines, taps, to + (first * halves + half) * item, halves, padded(outputs));
    }
  }
}

std::unique_ptr<LinkedRoutine> OpenClBackend::link(const Routine& routine, const std::uint8_t* list,
                                                   Addresses& addresses) {
  std::vector<LinkedLaunch> linked;
  for (const Launch& launch : read_launches(list, routine.list_bytes)) {
    LinkedLaunch own{nullptr, threads_of(launch.variant), launch.groups, double(launch.flops), {}};
    for (const auto& [buffer, value] : launch.arguments) {
      if (buffer < 0) {
        own.arguments.push_back(buffer == Launch::kScalar ? LinkedLaunch::Argument{nullptr, cl::Uint(value)}
                                                          : LinkedLaunch::Argument{nothing_.get(), ~cl::Uint{0}});
        continue;
      }
      const Place place = addresses.locate(buffer, value);
      own.arguments.push_back({static_cast<DeviceMemory*>(place.memory)->buffer.get(), cl::Uint(place.offset)});
    }
    own.kernel = kernel(launch.variant, addresses.end_step());
    linked.push_back(std::move(own));
  }
  return std::make_unique<OpenClRoutine>(*driver_, std::move(linked));
}

}  // namespace impasto
