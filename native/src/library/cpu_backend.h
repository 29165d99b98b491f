#pragma once

#include "library/backend.h"

namespace impasto {

class CpuBackend final : public Backend {
 public:
  // It has `count` threads, and spills go to `spill_folder`.
  CpuBackend(Index count, bool int8, std::string spill_folder);

  const Isa& isa() const { return isa_; }
  Device& device() { return device_; }
  bool can_spill() const { return !spill_folder_.empty(); }

  std::string folder() const override { return "cpu/"; }
  BackendLimits limits() const override { return {}; }
  std::unique_ptr<Memory> allocate(Index bytes) override;
  Index packed_bytes(const Weight& weight, const NumberType& type) const override;
  void pack(const Weight& weight, WeightReader& reader, std::uint8_t* to) const override;
  std::unique_ptr<LinkedRoutine> link(const Routine& routine, const std::uint8_t* list, Addresses& addresses) override;

  const Index threads;

 private:
  const Isa isa_;
  Device device_;
  const std::string kernel_choice_, spill_folder_;
};

}  // namespace impasto
