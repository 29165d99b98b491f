// The only file that knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstdint>
#include <memory>

#include "device.h"
#include "isa.h"
#include "packing.h"
#include "runtime/commands.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace impasto {
namespace {

using Address = std::uintptr_t;
using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A list and the arrays that it points into.
struct LoadedList {
  std::vector<Bytes> arrays;
  CommandList commands;
};

LoadedList load(const Device& device, const nb::bytes& list, const std::vector<Bytes>& arrays) {
  std::vector<Buffer> buffers;
  for (const Bytes& array : arrays) buffers.push_back({array.data(), Index(array.size())});
  return {arrays, CommandList(list.c_str(), Index(list.size()), buffers, device.panel_width())};
}

// Hands the commands that are not kernels to a Python object. The GIL is taken only for those, and for signals.
class PythonHost final : public Host {
 public:
  explicit PythonHost(nb::handle host) : host_(host) {}

  void perform(const Fill& fill) override { call("fill", fill.segment); }
  void perform(const Await& await) override { call("wait", await.segment); }
  void perform(const Spill& spill) override { transfer("spill", spill, PyBUF_READ); }
  void perform(const Restore& restore) override { transfer("restore", restore, PyBUF_WRITE); }

  void before_command() override {
    if (std::chrono::steady_clock::now() - checked_ < kSignalInterval) return;
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    checked_ = std::chrono::steady_clock::now();
  }

 private:
  // Another thread may hold the GIL for milliseconds, so it is not taken before every command.
  static constexpr std::chrono::milliseconds kSignalInterval{100};

  void call(const char* method, Index segment) {
    const nb::gil_scoped_acquire acquired;
    host_.attr(method)(segment);
  }

  template <class Transfer>
  void transfer(const char* method, const Transfer& op, int access) {
    const nb::gil_scoped_acquire acquired;
    char* const data = const_cast<char*>(static_cast<const char*>(op.data));
    const nb::object view = nb::steal(PyMemoryView_FromMemory(data, op.bytes, access));
    if (!view.is_valid()) throw nb::python_error();
    host_.attr(method)(view, op.position);
  }

  nb::handle host_;
  std::chrono::steady_clock::time_point checked_ = std::chrono::steady_clock::now();
};

void run(Device& device, const LoadedList& list, nb::handle host) {
  PythonHost adapter(host);
  const nb::gil_scoped_release released;
  list.commands.run(device, adapter);
}

nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>> allocate(std::size_t bytes) {
  auto pages = std::make_unique<Pages>(bytes);
  const nb::capsule owner(pages.get(), [](void* owned) noexcept { delete static_cast<Pages*>(owned); });
  return {pages.release()->data(), {bytes}, owner};
}

void bind_enums(nb::module_& m) {
  nb::enum_<Storage>(m, "Storage").value("f32", Storage::f32).value("f16", Storage::f16).value("bf16", Storage::bf16);
  nb::enum_<Blocks>(m, "Blocks")
      .value("none", Blocks::none)
      .value("q8_0", Blocks::q8_0)
      .value("q5_0", Blocks::q5_0)
      .value("q5_1", Blocks::q5_1)
      .value("q4_0", Blocks::q4_0)
      .value("q4_1", Blocks::q4_1)
      .value("q2_k", Blocks::q2_k)
      .value("q3_k", Blocks::q3_k)
      .value("q4_k", Blocks::q4_k)
      .value("q5_k", Blocks::q5_k)
      .value("q6_k", Blocks::q6_k)
      .value("int8", Blocks::int8);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("geglu", Activation::geglu)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("quick_gelu", Activation::quick_gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("tanh", Activation::tanh);
  nb::enum_<ConvKernel>(m, "ConvKernel")
      .value("direct", ConvKernel::direct)
      .value("im2col", ConvKernel::im2col)
      .value("winograd2", ConvKernel::winograd2)
      .value("winograd4", ConvKernel::winograd4)
      .value("winograd6", ConvKernel::winograd6)
      .value("int8", ConvKernel::int8);
  nb::enum_<LinearKernel>(m, "LinearKernel")
      .value("native", LinearKernel::native)
      .value("strassen", LinearKernel::strassen)
      .value("int8", LinearKernel::int8);
}

void bind_device(nb::module_& m) {
  nb::class_<Isa>(m, "Isa")
      .def_ro("name", &Isa::name)
      .def_ro("supported", &Isa::supported)
      .def_ro("proven", &Isa::proven)
      .def_prop_ro("has_int8", [](const Isa& isa) { return isa.int8 != nullptr; })
      .def_prop_ro("panel_width", [](const Isa& isa) { return isa.kernels->panel_width; });
  m.def("instruction_sets", instruction_sets);

  nb::class_<WeightLayout>(m, "WeightLayout")
      .def(nb::init<Index, Index, Index, Index, Storage, bool, Blocks>(), "outputs"_a, "inputs"_a, "taps"_a,
           "panel_width"_a, "storage"_a, "gated"_a, "blocks"_a = Blocks::none);
  m.def("packed_bytes", packed_bytes);
  m.def("allocate", allocate);

  nb::exception<CommandError>(m, "CommandError", PyExc_ValueError);
  nb::class_<LoadedList>(m, "CommandList");
  nb::class_<Device>(m, "Device")
      .def("__init__", [](Device* self, const Isa& isa, Index threads) { new (self) Device(isa, threads); })
      .def("load", load, "data"_a, "buffers"_a.noconvert())
      .def("run", run, "commands"_a, "host"_a = nb::none())
      .def(
          "pack_rows",
          [](Device& self, const WeightLayout& layout, Address rows, Index first, Index count, Address packed) {
            pack_rows(layout, reinterpret_cast<const void*>(rows), first, count, reinterpret_cast<void*>(packed),
                      self.pool());
          },
          nb::call_guard<nb::gil_scoped_release>());

  m.attr("SCRATCH_BYTES") = kScratchBytes;
  m.attr("STATS_SLICES") = kStatsSlices;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_NORM_CHANNELS") = kMaxNormChannels;
}

}  // namespace
}  // namespace impasto

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a back end that is still open at exit is no fault
  impasto::bind_enums(module);
  impasto::bind_device(module);
}
