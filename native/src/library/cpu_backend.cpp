#include "library/cpu_backend.h"

#include <algorithm>

#include "packing.h"
#include "runtime/commands.h"
#include "runtime/fields.h"

namespace impasto {
namespace {

constexpr Index kUnpadded = 64;  // a multiple of every panel and chunk

Isa best_isa() {
  const std::vector<Isa> all = instruction_sets();
  return *std::find_if(all.rbegin(), all.rend(), [](const Isa& isa) { return isa.supported && isa.proven; });
}

WeightLayout layout_of(const Weight& weight, const NumberType& type, Index panel_width) {
  const Shape& shape = weight.shape;
  return {shape.rows, shape.inputs, shape.taps, panel_width, type.storage, weight.gated, type.blocks};
}

class HostMemory final : public Memory {
 public:
  explicit HostMemory(Index size) : Memory(size), pages_(std::size_t(size)) {}
  std::uint8_t* host() override { return reinterpret_cast<std::uint8_t*>(pages_.data()); }
  void write(Index offset, const void* from, Index count) override { std::memcpy(host() + offset, from, count); }
  void read(Index offset, void* to, Index count) override { std::memcpy(to, host() + offset, count); }

 private:
  Pages pages_;
};

// Gives each product the type that its weights have in this checkpoint, and the kernel that suits this CPU.
class ProductLinker final : public Linker {
 public:
  ProductLinker(Addresses& addresses, const std::vector<Index>* kernels) : addresses_(addresses), kernels_(kernels) {}

  Buffer locate(Index buffer, Index offset) override {
    const Place place = addresses_.locate(buffer, offset);
    return {place.memory->host() + place.offset, place.bytes};
  }

  void revise(Command& command) override {
    const NumberType* const type = addresses_.end_step();
    if (Linear* const linear = std::get_if<Linear>(&command)) revise(*linear, type);
    if (Conv* const conv = std::get_if<Conv>(&command)) revise(*conv, type);
  }

 private:
  template <class Product>
  void revise(Product& op, const NumberType* type) {
    expect(type, "a product has no weights");
    op.weights.storage = type->storage, op.weights.blocks = type->blocks;
    if (!kernels_) return;
    expect(products_ < length(*kernels_) && (*kernels_)[products_] <= largest(op.kernel), "a kernel is unknown");
    op.kernel = decltype(op.kernel)((*kernels_)[products_++]);
  }

  Addresses& addresses_;
  const std::vector<Index>* const kernels_;
  Index products_ = 0;
};

class RunningHost final : public Host {
 public:
  RunningHost(const std::function<void(Index)>& before, const std::string& folder) : before_(before), folder_(folder) {}

  // A bundle's lists have none of these: which weights are streamed depends on the file, so the library plans that.
  void perform(const Fill&) override {}
  void perform(const Await&) override {}
  void perform(const Spill& spill) override { file().write(spill.position, spill.data, spill.bytes); }
  void perform(const Restore& restore) override { file().read(restore.position, restore.data, restore.bytes); }
  void before_command() override { before_(step_++); }

 private:
  File& file() {
    expect(!folder_.empty(), "a program spills unannounced");
    if (!file_) file_ = File::temporary(folder_);
    return *file_;
  }

  const std::function<void(Index)>& before_;
  const std::string& folder_;
  std::unique_ptr<File> file_;
  Index step_ = 0;
};

class CpuRoutine final : public LinkedRoutine {
 public:
  CpuRoutine(CommandList commands, Device& device, const std::string& folder)
      : commands_(std::move(commands)), device_(device), folder_(folder) {}

  void run(const std::function<void(Index)>& before) override {
    RunningHost host(before, folder_);
    commands_.run(device_, host);
  }

 private:
  const CommandList commands_;
  Device& device_;
  const std::string& folder_;
};

}  // namespace

CpuBackend::CpuBackend(Index count, bool int8, std::string spill_folder)
    : threads(count),
      isa_(best_isa()),
      device_(isa_, threads),
      kernel_choice_(joined({int8 && isa_.int8 ? "int8 " : "f32 ", isa_.name})),
      spill_folder_(std::move(spill_folder)) {}

std::unique_ptr<Memory> CpuBackend::allocate(Index bytes) { return std::make_unique<HostMemory>(bytes); }

Index CpuBackend::packed_bytes(const Weight& weight, const NumberType& type) const {
  if (weight.shape.is_vector) return (4 * weight.shape.rows + 63) / 64 * 64;
  return impasto::packed_bytes(layout_of(weight, type, device_.panel_width()));
}

void CpuBackend::pack(const Weight& weight, WeightReader& reader, std::uint8_t* to) const {
  const Shape& shape = weight.shape;
  const NumberType& type = reader.type_of(weight);
  if (shape.rows % kUnpadded || shape.inputs % kUnpadded) std::memset(to, 0, packed_bytes(weight, type));
  const WeightLayout layout = layout_of(weight, type, device_.panel_width());
  for (Index first = 0, run = reader.run_rows(weight); first < shape.rows; first += run) {
    const Index count = std::min(run, shape.rows - first);
    const std::uint8_t* const rows = reader.rows(weight, first, count);
    if (shape.is_vector) {
      std::memcpy(to + 4 * first, rows, 4 * count);
    } else {
      pack_rows(layout, rows, first, count, to, reader.device().pool());
    }
  }
}

std::unique_ptr<LinkedRoutine> CpuBackend::link(const Routine& routine, const std::uint8_t* list,
                                                Addresses& addresses) {
  const auto chosen = routine.kernels.find(kernel_choice_);
  ProductLinker linker(addresses, chosen == routine.kernels.end() ? nullptr : &chosen->second);
  CommandList commands(list, routine.list_bytes, linker, device_.panel_width());
  return std::make_unique<CpuRoutine>(std::move(commands), device_, spill_folder_);
}

}  // namespace impasto
