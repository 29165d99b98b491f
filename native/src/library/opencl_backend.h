// Runs a bundle's launches. src/impasto/bundle/launches.py gives their format.
#pragma once

#include <set>
#include <tuple>

#include "library/backend.h"
#include "library/checkpoint.h"
#include "library/crash_marker.h"
#include "library/opencl_driver.h"

namespace impasto {

struct Launch {
  static constexpr Index kNotGiven = -1, kScalar = -2;
  static constexpr Index kNoTrial = -1;  // another launch of its op has the op's trial
  struct Argument {
    Index buffer, value;  // an offset in that buffer, or a scalar's bits
  };
  Index variant, trial, groups, flops;
  std::vector<Argument> arguments;
};

std::vector<Launch> read_launches(const std::uint8_t* list, Index bytes);

using KernelUse = std::tuple<Index, Index, const NumberType*>;  // a variant, its trial, and its weights' type

class OpenClBackend final : public Backend {
 public:
  static constexpr Index kDriverBytes = 128 << 20;  // an estimate, for the driver, its compiler and its programs

  OpenClBackend(const Bundle& bundle, const impasto_model_options& options, const Notify& note);

  const OpenClDriver& driver() const { return *driver_; }
  const std::string& name() const { return driver_->name; }
  // Leaves the tiled kernels for the plain ones, unless there is no such way on.
  bool use_plain_kernels();
  // The crash marker for what is being done with the present kernels: "testing" or "running".
  std::string marker_file(const char* doing) const { return driver_->cache_file(joined({kernel_set_, "-", doing})); }

  // A variant for weights of this type, or for none. Only a caller that holds a marker may be the first to ask.
  cl::Handle kernel(Index variant, const NumberType* type);
  std::string kernel_name(Index variant) const { return excerpt(sources_["variants"].at(variant)["kernel"].text()); }
  std::set<KernelUse> ready;  // those that are built and have passed

  std::string folder() const override { return kernel_set_ + "/"; }
  BackendLimits limits() const override { return {driver_->largest_allocation, driver_->memory_bytes, false}; }
  std::unique_ptr<Memory> allocate(Index bytes) override;
  Index packed_bytes(const Weight& weight, const NumberType& type) const override;
  void pack(const Weight& weight, WeightReader& reader, std::uint8_t* to) const override;
  std::unique_ptr<LinkedRoutine> link(const Routine& routine, const std::uint8_t* list, Addresses& addresses) override;

 private:
  bool has_crashed(bool forget) const;
  Index threads_of(Index variant) const { return sources_["variants"].at(variant)["threads"].integer(1, 1024); }

  std::unique_ptr<OpenClDriver> driver_;
  Json sources_;
  std::string kernel_set_;  // "tiled" or "plain"
  bool may_use_plain_ = false;
  OpenClDriver::Owned nothing_{nullptr, nullptr};  // stands in for an address that is not given
  std::map<std::pair<Index, const NumberType*>, OpenClDriver::Owned> kernels_;
};

}  // namespace impasto
