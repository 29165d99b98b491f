// The only file that knows Python. Memory is passed as addresses; the Python side keeps it alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "device.h"
#include "isa.h"
#include "packing.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace impasto {
namespace {

using Address = std::uintptr_t;

// A struct's field as Python passes it, and back.
template <class Field>
using Passed = std::conditional_t<std::is_pointer_v<Field>, Address, Field>;

template <class Field>
Field received(Passed<Field> value) {
  if constexpr (std::is_pointer_v<Field>) {
    return reinterpret_cast<Field>(value);
  } else {
    return value;
  }
}

// Binds an aggregate with these fields, to be made from keyword arguments.
template <class Struct, class... Fields, class... Names>
void bind_struct(nb::module_& module, const char* name, Names... names) {
  nb::class_<Struct>(module, name)
      .def(
          "__init__", [](Struct* self, Passed<Fields>... values) { new (self) Struct{received<Fields>(values)...}; },
          names...);
}

struct Routine {
  std::vector<Op> ops;
};

template <class... Ops>
void bind_routine(nb::module_& module, std::variant<Ops...>*) {
  auto routine = nb::class_<Routine>(module, "Routine").def(nb::init<>());
  (routine.def("append", [](Routine& self, const Ops& op) { self.ops.emplace_back(op); }), ...);
}

// Signal handlers need the GIL, which another thread may hold for milliseconds, so it is not taken after every op.
constexpr std::chrono::milliseconds kSignalInterval{100};

void run_routine(Device& device, const Routine& routine) {
  const nb::gil_scoped_release released;
  auto checked = std::chrono::steady_clock::now();
  for (const Op& op : routine.ops) {
    if (std::chrono::steady_clock::now() - checked > kSignalInterval) {
      const nb::gil_scoped_acquire acquired;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      checked = std::chrono::steady_clock::now();
    }
    device.run(op);
  }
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
      .value("q4_1", Blocks::q4_1);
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
      .value("winograd6", ConvKernel::winograd6);
}

void bind_ops(nb::module_& m) {
  using In = const void*;
  using Floats = const float*;
  bind_struct<Input, In, In, Floats, Index, Index, Index, Index, Index, bool, bool, Storage>(
      m, "Input", "x"_a, "tail"_a, "affine"_a, "images"_a, "height"_a, "width"_a, "x_channels"_a, "tail_channels"_a,
      "silu"_a, "upsample"_a, "storage"_a);
  bind_struct<Output, void*, Floats, In, In, Index, Index, Index, Index, Index, Activation, Storage, In, Index>(
      m, "Output", "out"_a, "bias"_a, "image_bias"_a, "residual"_a, "images"_a, "height"_a, "width"_a, "channels"_a,
      "image_bias_stride"_a, "activation"_a, "storage"_a, "gate"_a, "gate_stride"_a);
  bind_struct<PackedWeights, const void*, Storage, Blocks>(m, "PackedWeights", "data"_a, "storage"_a,
                                                           "blocks"_a = Blocks::none);
  bind_struct<Quantise, In, void*, Index, Index, Storage, Blocks>(m, "Quantise", "packed"_a, "out"_a, "elements"_a,
                                                                  "taps"_a, "storage"_a, "blocks"_a);
  bind_struct<Linear, Input, PackedWeights, Output, bool>(m, "Linear", "input"_a, "weights"_a, "output"_a,
                                                          "strassen"_a);
  bind_struct<Conv, Input, PackedWeights, Output, Index, Index, ConvKernel>(
      m, "Conv", "input"_a, "weights"_a, "output"_a, "stride"_a, "pad"_a, "kernel"_a);
  bind_struct<Rows, In, Index, Index>(m, "Rows", "data"_a, "image_stride"_a, "stride"_a);
  bind_struct<Pointwise, Rows, Rows, Rows, Rows, Rows, Rows, Rows, Rows, Floats, Floats, Floats, Index, Index, Index,
              Index, Index, Index, bool, bool, Activation, float, float, Storage>(
      m, "Pointwise", "x"_a, "tail"_a, "times"_a, "scale"_a, "shift"_a, "y"_a, "gate"_a, "out"_a, "affine"_a,
      "slopes"_a, "gain"_a, "images"_a, "height"_a, "width"_a, "channels"_a, "x_width"_a, "x_channels"_a, "upsample"_a,
      "repeat"_a, "activation"_a, "slope"_a, "factor"_a, "storage"_a);
  bind_struct<GroupStats, Input, In, Index, Floats, Floats, Index, float, double*, float*>(
      m, "GroupStats", "input"_a, "image_bias"_a, "image_bias_stride"_a, "gain"_a, "bias"_a, "groups"_a, "eps"_a,
      "partials"_a, "affine"_a);
  bind_struct<Norm, Rows, Rows, Rows, Floats, Floats, void*, Index, Index, Index, Index, bool, float, Storage>(
      m, "Norm", "x"_a, "scale"_a, "shift"_a, "gain"_a, "bias"_a, "out"_a, "images"_a, "tokens"_a, "heads"_a,
      "head_size"_a, "rms"_a, "eps"_a, "storage"_a);
  bind_struct<Rope, Rows, Floats, void*, Index, Index, Index, Index, Index, bool, Storage>(
      m, "Rope", "x"_a, "rotations"_a, "out"_a, "images"_a, "tables"_a, "tokens"_a, "heads"_a, "head_size"_a,
      "halves"_a, "storage"_a);
  bind_struct<ScoreBias, Floats, Index, Index, Index, Index>(m, "ScoreBias", "data"_a, "images_per_table"_a,
                                                             "table_stride"_a, "head_stride"_a, "query_stride"_a);
  bind_struct<Attention, In, In, In, void*, Index, Index, Index, Index, Index, Index, Index, Index, Index, bool, float,
              ScoreBias, Storage>(m, "Attention", "q"_a, "k"_a, "v"_a, "out"_a, "q_stride"_a, "k_stride"_a,
                                  "v_stride"_a, "images"_a, "queries"_a, "keys"_a, "heads"_a, "key_heads"_a,
                                  "head_size"_a, "causal"_a, "divisor"_a, "bias"_a, "storage"_a);
  bind_routine(m, static_cast<Op*>(nullptr));
}

void bind_device(nb::module_& m) {
  nb::class_<Isa>(m, "Isa")
      .def_ro("name", &Isa::name)
      .def_ro("supported", &Isa::supported)
      .def_ro("proven", &Isa::proven)
      .def_prop_ro("panel_width", [](const Isa& isa) { return isa.kernels->panel_width; });
  m.def("instruction_sets", instruction_sets);

  bind_struct<WeightLayout, Index, Index, Index, Index, Storage, bool, Blocks>(
      m, "WeightLayout", "outputs"_a, "inputs"_a, "taps"_a, "panel_width"_a, "storage"_a, "gated"_a,
      "blocks"_a = Blocks::none);
  m.def("packed_bytes", packed_bytes);
  m.def("allocate", allocate);

  nb::class_<Device>(m, "Device")
      .def("__init__", [](Device* self, const Isa& isa, Index threads) { new (self) Device(isa, threads); })
      .def("run", run_routine)
      .def(
          "pack_rows",
          [](Device& self, const WeightLayout& layout, Address rows, Index first, Index count, Address packed) {
            pack_rows(layout, received<const void*>(rows), first, count, received<void*>(packed), self.pool());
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
  impasto::bind_ops(module);
  impasto::bind_device(module);
}
