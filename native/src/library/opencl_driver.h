// An OpenCL device that is open, from a driver that is loaded at run time. Whatever fails throws DriverError.
#pragma once

#include <memory>

#include "library/error.h"
#include "library/opencl_api.h"

namespace impasto {

// Sixteen hexadecimal digits, for naming a cache's files.
std::string digest(std::string_view text);

class OpenClDriver {
 public:
  using Owned = std::unique_ptr<void, cl::Int (*)(cl::Handle)>;

  // Takes the first GPU, cards before built-in ones, or else a CPU. `library` may be null.
  OpenClDriver(const char* library, std::string cache_folder);

  Owned allocate(Index bytes) const;
  // From a cached binary or from source, once it is known to keep to the device's limits.
  Owned build(const std::string& source, const std::string& kernel, Index threads) const;
  static void check(cl::Int status, const char* doing);
  cl::Handle queue() const { return queue_.get(); }
  // A file in the cache folder that is only for this driver.
  std::string cache_file(const std::string& ending) const { return cache_prefix_ + ending; }

  cl::Functions api{};
  std::string name;
  bool is_cpu = false;
  Index largest_allocation = 0, memory_bytes = 0;
  double flops_per_launch = 0;

 private:
  void choose_device();
  Index number(cl::Handle device, cl::Query query) const;
  std::string text(cl::Query query) const;
  Owned load_binary(const std::string& path) const;
  Owned compile(const std::string& source, const std::string& kernel, const std::string& path) const;

  cl::Handle device_ = nullptr;
  Owned context_{nullptr, nullptr}, queue_{nullptr, nullptr};
  std::string cache_prefix_;
};

}  // namespace impasto
