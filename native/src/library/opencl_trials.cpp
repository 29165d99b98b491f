#include "library/opencl_trials.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <random>

namespace impasto {
namespace {

constexpr double kLimit = 1e-4;  // of the relative error
constexpr Index kMostTrialBytes = 64 << 20;

Floats noise(Index count, std::mt19937& random) {
  Floats values(std::size_t(count), 0);
  for (float& each : values) each = float(random() >> 8) * 0x1p-23f - 1;
  return values;
}

// Random floats, or for a type that nothing is converted to, random blocks with sensible scales.
class RandomTensor final : public ByteSource {
 public:
  RandomTensor(const Shape& shape, const NumberType& packed, std::mt19937& random) {
    const NumberType& stored = packed.encode ? kFloat32 : packed;
    const Index elements = shape.rows * shape.columns();
    expect(4 * elements <= kMostTrialBytes && shape.inputs % packed.elements == 0, "a trial's weight makes no sense");
    source = {{this, &stored, 0, 0, shape.rows, shape.columns(), false}, &packed, {}};
    data_.resize(std::size_t(stored.bytes_of(elements)));
    if (packed.encode) {
      stored.encode(noise(elements, random).data(), elements, data_.data());
      return;
    }
    const BlockFormat format = kBlockFormats[int(packed.blocks)];
    for (std::uint8_t& each : data_) each = std::uint8_t(random());
    for (Index at = format.halves_at; at < length(data_); at += format.bytes) {
      for (Index half = 0; half < format.halves; ++half) data_[at + 2 * half + 1] = 0x14;  // a float16 near 0.001
    }
  }

  void read(Index offset, void* to, Index bytes) const override { std::memcpy(to, &data_[offset], bytes); }

  Source source;

 private:
  Bytes data_;
};

// The output of each of a trial's routines, from the same ports and weights on either back end.
std::vector<Floats> results_on(Backend& backend, const std::string& name, const NumberType* type,
                               const PhaseContext& job) {
  const Bundle& bundle = job.bundle;
  Sources sources(bundle.tensors.size(), Source{{}, &kFloat32, {}});
  std::list<RandomTensor> tensors;
  for (const Index weight : bundle.program(name).weights) {
    for (const Index tensor : bundle.weights[weight].tensors) {
      const Shape& shape = bundle.tensors[tensor].shape;
      std::mt19937 random{std::uint32_t(tensor)};
      sources[tensor] = tensors.emplace_back(shape, type && !shape.is_vector ? *type : kFloat32, random).source;
    }
  }
  const std::optional<Fit> fit = Fitter(bundle, sources, kMostTrialBytes).fit(backend, {bundle.program(name)}, 0);
  if (!fit) throw DriverError("the device has no room for a kernel's trial");
  WeightStore store;
  const PhaseContext context{bundle, sources, job.cpu, store, job.check_cancelled, [](Index, Index) {}};
  Phase phase(*fit, context);
  const Program& program = phase[0].program();
  expect(program.outputs.size() == program.routines.size(), "a trial lacks an output");
  std::mt19937 random;
  const Floats ports = noise(program.ports_bytes / 4, random);
  std::vector<Floats> results;
  for (Index index = 0; index < length(program.routines); ++index) {
    phase[0].ports().write(0, ports.data(), 4 * length(ports));
    phase[0].run_routine(index);
    results.push_back(phase[0].read(program.outputs[index]));
  }
  return results;
}

bool agree(const Floats& got, const Floats& wanted) {
  double gap = 0, size = 0;
  for (std::size_t at = 0; at < std::min(got.size(), wanted.size()); ++at) {
    gap += std::pow(got[at] - wanted[at], 2), size += std::pow(wanted[at], 2);
  }
  return got.size() == wanted.size() && gap < kLimit * kLimit * size;
}

void hold_trial(OpenClBackend& opencl, const KernelUse& use, const PhaseContext& context) {
  const auto [variant, trial, type] = use;
  const Archive& archive = context.bundle.archive;
  const std::string name = joined({"trials/", trial, "-", type ? type->elements : 1});
  const std::string what =
      joined({archive.checksum("kernels.json"), " ", archive.checksum(name + ".lists"), " ", type ? type->name : ""});
  const std::string record = opencl.driver().cache_file(digest(what) + ".passed");
  if (size_or_zero(record)) return;
  const std::vector<Floats> got = results_on(opencl, name, type, context);
  const std::vector<Floats> wanted = results_on(context.cpu, context.cpu.folder() + name, type, context);
  if (!std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), agree)) {
    throw DriverError(joined({"kernel ", opencl.kernel_name(variant), " gives wrong numbers on ", opencl.name()}));
  }
  try_replace(record, {'x'});
}

const NumberType* matrix_type(const Launch& launch, const Program& program, const PhaseContext& context) {
  for (const Launch::Argument& each : launch.arguments) {
    if (each.buffer < 1 || each.buffer > length(program.weights)) continue;
    const Weight& weight = context.bundle.weights[program.weights[each.buffer - 1]];
    if (!weight.shape.is_vector) return &packed_type(weight, context.sources);
  }
  return nullptr;
}

void add_untried(OpenClBackend& opencl, const Program& program, const PhaseContext& context,
                 std::set<KernelUse>& wanted) {
  const Bytes lists = context.bundle.archive.read(program.name + ".lists");
  for (const Routine& routine : program.routines) {
    expect(routine.list_offset + routine.list_bytes <= length(lists), "a list is cut short");
    for (const Launch& launch : read_launches(lists.data() + routine.list_offset, routine.list_bytes)) {
      const NumberType* const type = matrix_type(launch, program, context);
      const KernelUse use{launch.variant, launch.trial, type};
      if (!opencl.ready.count(use)) wanted.insert(use);
    }
  }
}

}  // namespace

void prepare_kernels(OpenClBackend& opencl, const std::vector<const Fit*>& phases, const PhaseContext& context) {
  std::set<KernelUse> wanted;
  for (const Fit* const phase : phases) {
    if (phase->backend != &opencl) continue;
    for (const Program& program : phase->programs) add_untried(opencl, program, context, wanted);
  }
  Index done = 0;
  for (const KernelUse& use : wanted) {
    context.on_loading(done++, length(wanted));
    const CrashMarker marker(opencl.marker_file("testing"), true);
    const auto [variant, trial, type] = use;
    opencl.kernel(variant, type);
    if (trial != Launch::kNoTrial) hold_trial(opencl, use, context);
    opencl.ready.insert(use);
  }
  if (done) context.on_loading(done, done);
}

}  // namespace impasto
