// Every kernel of every instruction set that this CPU has, against plain loops, on seeded awkward shapes.
// Each op also has to give the same bits on one thread and on five, and to allocate nothing. As a command it has
// to give them again, and a damaged copy of that command has to be refused or to stay within its buffers.
//
// Usage: native_tests [SEEDS [INSTRUCTION_SET...]]. Without names, all that the CPU has; a named one that it lacks
// fails.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <type_traits>

#include "fixture.h"
#include "isa.h"
#include "lists.h"
#include "plain.h"

namespace {
std::atomic<long> allocations{0};
}

// Not inlined, or GCC takes the pairing of `new` with `free` for a mistake.
__attribute__((noinline)) void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
__attribute__((noinline)) void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace impasto {

namespace {

constexpr const char* kStorageNames[] = {"f32", "f16", "bf16"};

// Relative L2 errors beyond that of rounding the result: in float32 arithmetic, then with operands of each 16-bit type.
constexpr double kLimits[] = {2e-5, 3e-3, 6e-3};
constexpr double kExact = kLimits[0], kRoundedToBytes = 6e-2;  // of a few results, among which some cancel

Storage storage_of(const Linear& op) { return op.output.storage; }
Storage storage_of(const Conv& op) { return op.output.storage; }
Storage storage_of(const GroupStats&) { return Storage::f32; }
template <class Kind>
Storage storage_of(const Kind& op) {
  return op.storage;
}

class Suite {
 public:
  explicit Suite(const std::vector<std::string>& names) {
    for (const Isa& isa : instruction_sets()) {
      if (!names.empty() && std::find(names.begin(), names.end(), isa.name) == names.end()) continue;
      if (isa.supported) {
        targets_.push_back(std::make_unique<Target>(isa));
      } else {
        std::printf("%s: skipped, this CPU lacks it\n", isa.name);
      }
    }
    if (targets_.size() < names.size()) {
      std::printf("FAILED: not every named instruction set can run\n");
      ++failures_;
    }
  }

  // `out` is where the op writes, and may hold one of its inputs. With `byte_limit`, it runs only in int8 arithmetic.
  template <class Kind>
  void check(const std::string& name, Kind op, Fixture& fixture, void* out, const plain::Result& want,
             double byte_limit = 0) {
    const Storage storage = storage_of(op);
    const std::string label = name + " in " + kStorageNames[int(fixture.storage)];
    char *const begin = static_cast<char*>(out), *const end = begin + want.size() * (storage == Storage::f32 ? 4 : 2);
    const std::vector<char> before(begin, end);
    const double rounding = relative_error([&](Index at) { return plain::rounded(want[at], storage); }, want);
    std::vector<const void*> tested;  // instruction sets share tables
    for (const auto& target : targets_) {
      const Products* narrow = target->one.narrow_products(op);
      if (byte_limit && !narrow) continue;
      const void* table = narrow ? static_cast<const void*>(narrow) : target->isa.kernels;
      if (std::find(tested.begin(), tested.end(), table) != tested.end()) continue;
      tested.push_back(table);

      if constexpr (std::is_same_v<Kind, Linear> || std::is_same_v<Kind, Conv>) {
        op.weights = fixture.pack(*target->isa.kernels, target->several.pool());
      }
      const auto run = [&](Device& device) {
        const long allocated = allocations;
        device.run(op);
        if (allocations != allocated) fail(*target, label, "allocates");
        const std::vector<char> got(begin, end);
        std::copy(before.begin(), before.end(), begin);
        return got;
      };
      const std::vector<char> got = run(target->one);
      const double error =
          relative_error([&](Index at) { return plain::element(got.data(), storage, at); }, want) - rounding;
      const double limit = byte_limit ? byte_limit : kLimits[narrow ? int(storage) : 0];
      if (!(error < limit)) fail(*target, label, "is off by " + std::to_string(error));
      if (got != run(target->several)) fail(*target, label, "depends on the count of threads");
      if (tested.size() == 1) {
        OneCommand command(op, fixture.arrays());
        if (const char* fault = command.fault(target->one, out, got, unsigned(target->checked))) {
          fail(*target, label, fault);
        }
      }
      target->worst = std::max(target->worst, error);
      ++target->checked;
    }
  }

  // For a command that is not a kernel, and leaves `data` as it is.
  void check_command(const Command& command, std::vector<char>& data) {
    for (unsigned seed = 0; seed < 20 && !targets_.empty(); ++seed) {
      OneCommand list(command, {{data.data(), Index(data.size())}});
      const void* const out = command.index() < 2 ? nullptr : data.data();
      if (const char* fault = list.fault(targets_[0]->one, out, data, seed)) fail(*targets_[0], "a transfer", fault);
    }
  }

  int report() const {
    for (const auto& target : targets_) {
      std::printf("%s: %d ops, largest error %.1e\n", target->isa.name, target->checked, target->worst);
    }
    std::printf("%d failures\n", failures_);
    return failures_ ? EXIT_FAILURE : EXIT_SUCCESS;
  }

 private:
  struct Target {
    explicit Target(const Isa& set) : isa(set), one(set, 1), several(set, 5) {}
    Isa isa;
    Device one, several;
    double worst = 0;
    int checked = 0;
  };

  template <class Got>
  static double relative_error(Got got, const plain::Result& want) {
    double error = 0, size = 0;
    for (Index at = 0; at < Index(want.size()); ++at) {
      const double difference = got(at) - want[at];
      error += difference * difference;
      size += want[at] * want[at];
    }
    // Results are of order 1. A few that are all near 0, by cancellation or in gelu's tail, are not held to their size.
    return std::sqrt(error / std::max(size, 1.0));
  }

  void fail(const Target& target, const std::string& name, const std::string& what) {
    std::printf("FAILED on %s: %s %s\n", target.isa.name, name.c_str(), what.c_str());
    ++failures_;
  }

  std::vector<std::unique_ptr<Target>> targets_;
  int failures_ = 0;
};

struct Shape {
  Index images, height, width, x_channels, tail_channels, outputs;
};

Shape random_shape(Fixture& f) {
  return {f.pick({1, 2, 3}), f.side(), f.side(), f.channels(), f.maybe() ? f.channels() : 0, f.channels()};
}

void test_linear(Suite& suite, const std::string& name, Fixture& f, Shape s, Blocks random_blocks = Blocks::none) {
  const auto activation = Activation(f.pick({0, 0, 1, 1, 2, 3, 4, 5, 6}));
  const bool gated = activation == Activation::geglu;
  Linear op{f.input(s.images, s.height, s.width, s.x_channels, s.tail_channels),
            {},
            f.output(s.images, s.height, s.width, s.outputs, activation),
            LinearKernel::native};
  if (!f.maybe()) op.output.bias = f.values(s.outputs << gated);
  if (f.maybe()) op.output.gate = f.activations((s.images - 1) * op.output.gate_stride + s.outputs);
  f.make_weights(s.outputs << gated, s.x_channels + s.tail_channels, 1, gated);
  if (random_blocks != Blocks::none) f.make_random_blocks(s.outputs << gated, s.x_channels, gated, random_blocks);
  const plain::Result want = plain::evaluate(op, f.weights);
  suite.check("linear " + name, op, f, op.output.out, want);
  op.kernel = LinearKernel::strassen;
  suite.check("strassen " + name, op, f, op.output.out, want);
  op.kernel = LinearKernel::int8;
  suite.check("int8 linear " + name, op, f, op.output.out, want, kRoundedToBytes);
}

enum class Resize { none, down, up };

void test_conv(Suite& suite, const std::string& name, Fixture& f, Shape s, Resize resize) {
  Conv op{f.input(s.images, s.height, s.width, s.x_channels, s.tail_channels), {}, {}, 1, 1, {}};
  if (resize == Resize::down) {
    op.stride = 2;
    op.pad = std::min(s.height, s.width) > 1 ? f.pick({0, 1}) : 1;
    for (Index* side : {&s.height, &s.width}) *side = (*side + op.pad - 2) / 2 + 1;
  } else if (resize == Resize::up) {
    op.input.upsample = true;
    for (Index* side : {&s.height, &s.width}) *side = 2 * *side - f.pick({0, 0, 0, 1});
  }
  op.output = f.output(s.images, s.height, s.width, s.outputs, Activation::none);
  op.output.bias = f.values(s.outputs);
  f.make_weights(s.outputs, s.x_channels + s.tail_channels, 9, false);
  const plain::Result want = plain::evaluate(op, f.weights);
  const char* const kernels[] = {"direct ", "im2col ", "winograd2 ", "winograd4 ", "winograd6 "};
  for (int kernel = 0; kernel < (op.stride == 1 ? 5 : 2); ++kernel) {
    op.kernel = ConvKernel(kernel);
    suite.check(kernels[kernel] + name, op, f, op.output.out, want);
  }
  op.kernel = ConvKernel::int8;
  suite.check("int8 conv " + name, op, f, op.output.out, want, kRoundedToBytes);
}

// Some rows of a convolution, from only the input's rows that they need, against the same rows of the whole.
void test_band(Suite& suite, const std::string& name, Fixture& f, Resize resize) {
  const Index width = f.pick({2, 5, 9}), inputs = f.channels(), outputs = f.channels();
  const bool up = resize == Resize::up, down = resize == Resize::down;
  Conv op{f.input(1, up ? 6 : down ? 24 : 12, width, inputs, 0), {}, {}, 1 + down, down ? f.pick({0, 1}) : 1, {}};
  const Index out_width = up ? 2 * width : down ? (width + op.pad - 2) / 2 + 1 : width;
  const Index row = out_width * outputs, first = f.pick({0, 2, 6}), count = f.pick({2, 6});
  op.input.upsample = up;
  op.output = f.output(1, 12, out_width, outputs, Activation::none);
  op.output.residual = nullptr;
  f.make_weights(outputs, inputs, 9, false);
  const plain::Result whole = plain::evaluate(op, f.weights);

  const Index top = std::max<Index>(first * op.stride - op.pad, 0) >> up;
  const Index end = std::min(op.input.height, (((first + count - 1) * op.stride - op.pad + 2) >> up) + 1);
  const Index row_bytes = width * inputs * (f.storage == Storage::f32 ? 4 : 2);
  void* const rows = f.activations((end - top) * width * inputs);
  std::memcpy(rows, static_cast<const char*>(op.input.x) + top * row_bytes, std::size_t((end - top) * row_bytes));
  op.input.x = rows, op.input.height = end - top, op.input.skip = first * op.stride - (top << up);
  op.output.out = f.activations(count * row), op.output.height = count;
  const plain::Result want(whole.begin() + first * row, whole.begin() + (first + count) * row);
  for (int kernel = 0; kernel < (down ? 2 : 5); ++kernel) {
    op.kernel = ConvKernel(kernel);
    suite.check("band with kernel " + std::to_string(kernel) + " " + name, op, f, op.output.out, want);
  }
}

// With operands that bytes hold exactly, int8 has to be as exact as float32.
void test_exact_bytes(Suite& suite, const std::string& name, Fixture& f, Shape s, Index taps, Blocks blocks) {
  const Input in = f.byte_input(s.images, s.height, s.width, s.x_channels);
  const Output out = f.output(s.images, s.height, s.width, s.outputs, Activation::none);
  blocks == Blocks::none ? f.make_byte_weights(s.outputs, s.x_channels, taps)
                         : f.make_random_blocks(s.outputs, s.x_channels, false, blocks);
  const auto check = [&](auto op) {
    suite.check("int8 " + name, op, f, out.out, plain::evaluate(op, f.weights), kExact);
  };
  taps == 1 ? check(Linear{in, {}, out, LinearKernel::int8}) : check(Conv{in, {}, out, 1, 1, ConvKernel::int8});
}

// Every product is as large as can be, and of one sign, whichever signs neighbouring activations have.
void test_no_saturation(Suite& suite, Fixture& f) {
  constexpr Index kPatterns = 4, kInputs = 64;
  const auto value = [](Index at) { return at / kInputs >> at % 2 & 1 ? -1.0f : 1.0f; };
  const Linear op{f.byte_input(1, 1, kPatterns, kInputs),
                  {},
                  f.output(1, 1, kPatterns, kPatterns, Activation::none),
                  LinearKernel::int8};
  f.make_byte_weights(kPatterns, kInputs, 1);
  for (Index at = 0; at < kPatterns * kInputs; ++at)
    f.put(const_cast<void*>(op.input.x), at, f.weights[at] = value(at));
  suite.check("int8 at its limits", op, f, op.output.out, plain::evaluate(op, f.weights), 1e-2);
}

void test_hadamard(Suite& suite, const std::string& name, Fixture& f) {
  const Index runs = f.pick({1, 3}), size = f.pick({16, 64, 256});
  const Hadamard op{f.activations(runs * size), f.activations(runs * size), runs, size, f.storage};
  suite.check("hadamard " + name, op, f, op.out, plain::evaluate(op));
}

void test_emphasis(Suite& suite, const std::string& name, Fixture& f) {
  const Index images = f.pick({1, 3}), pixels = f.pick({5, 12}), channels = f.pick({3, 16, 37});
  const Index size = images * pixels * channels;
  const Emphasis op{f.activations(size), f.activations(size), images, pixels, channels, f.storage};
  suite.check("emphasis " + name, op, f, op.out, plain::evaluate(op));
}

void test_pointwise(Suite& suite, const std::string& name, Fixture& f, Shape s) {
  Pointwise op{};
  op.x = f.rows(s.images, s.height * s.width, s.x_channels);
  if (s.tail_channels) op.tail = f.rows(s.images, s.height * s.width, s.tail_channels);
  op.x_width = s.width, op.x_channels = s.x_channels, op.channels = s.x_channels + s.tail_channels;
  op.upsample = f.maybe(), op.repeat = f.maybe(), op.storage = f.storage;
  op.images = s.images << op.repeat;
  op.height = op.upsample ? 2 * s.height - f.pick({0, 1}) : s.height;
  op.width = op.upsample ? 2 * s.width - f.pick({0, 1}) : s.width;
  const Index pixels = op.height * op.width;
  void* const out = f.activations(op.images * pixels * op.channels);
  op.out = {out, pixels * op.channels, op.channels};
  if (!op.upsample && !op.repeat && !s.tail_channels && f.maybe()) op.x = op.out;
  for (Rows* whole : {&op.times, &op.y}) *whole = f.maybe_rows(op.images, pixels, op.channels);
  for (Rows* per_image : {&op.scale, &op.shift, &op.gate}) *per_image = f.maybe_rows(op.images, 0, op.channels);
  if (f.maybe()) op.affine = f.values(op.images * 2 * op.channels);
  if (f.maybe()) op.slopes = f.values(op.channels);
  if (f.maybe()) op.gain = f.values(1);
  op.activation = Activation(f.pick({0, 0, 2, 3, 4, 5, 6}));
  op.slope = float(f.pick({0, 1, 5, 5})) / 5, op.factor = f.maybe() ? 0.2f : 1;
  suite.check("pointwise " + name, op, f, out, plain::evaluate(op));
}

void test_group_stats(Suite& suite, const std::string& name, Fixture& f, Index pixels) {
  const Index images = f.pick({1, 3}), groups = f.pick({1, 3, 32}), channels = groups * f.pick({2, 3, 10});
  const Index tail = f.pick({0, 1, channels / 2});
  const float mean = float(f.pick({0, f.storage == Storage::f32 ? 3000 : 30}));
  const Input in{f.activations(images * pixels * (channels - tail), 1, mean),
                 tail ? f.activations(images * pixels * tail, 1, mean) : nullptr,
                 nullptr,
                 images,
                 1,
                 pixels,
                 channels - tail,
                 tail,
                 false,
                 false,
                 f.storage};
  const GroupStats op{in,
                      f.maybe() ? f.activations(images * channels) : nullptr,
                      channels,
                      f.values(channels),
                      f.values(channels),
                      groups,
                      1e-5f,
                      reinterpret_cast<double*>(f.values(images * kStatsSlices * groups * 4)),
                      f.values(images * 2 * channels)};
  suite.check("group stats " + name, op, f, op.affine, plain::evaluate(op));
}

void test_norm(Suite& suite, const std::string& name, Fixture& f) {
  const Index images = f.pick({1, 2}), tokens = f.pick({1, 5, 75}), heads = f.pick({1, 3});
  const Index size = f.maybe() ? 329 : f.channels(), channels = heads * size;
  const Norm op{f.rows(images, tokens, channels),
                f.maybe_rows(images, 0, channels),
                f.maybe_rows(images, 0, channels),
                f.maybe() ? nullptr : f.values(size),
                f.maybe() ? nullptr : f.values(size),
                f.activations(images * tokens * channels),
                images,
                tokens,
                heads,
                size,
                f.maybe(),
                1e-5f,
                f.storage};
  suite.check("norm " + name, op, f, op.out, plain::evaluate(op));
}

void test_rope(Suite& suite, const std::string& name, Fixture& f) {
  const Index tables = f.pick({1, 2}), images = tables * f.pick({1, 2}), tokens = f.pick({1, 5, 75});
  const Index heads = f.pick({1, 3}), size = 2 * f.channels();
  const Rope op{f.rows(images, tokens, heads * size),
                f.values(tables * tokens * size),
                f.activations(images * tokens * heads * size),
                images,
                tables,
                tokens,
                heads,
                size,
                f.maybe(),
                f.storage};
  suite.check("rope " + name, op, f, op.out, plain::evaluate(op));
}

// Every query keeps its first key, which is all that a causal one may have.
ScoreBias random_bias(Fixture& f, Index images, Index heads, Index queries, Index keys) {
  const Index tables = f.pick({1, images}), own_heads = f.pick({1, heads}), own_queries = f.pick({1, queries});
  const Index table = own_heads * own_queries * keys;
  float* const data = f.values(tables * table);
  for (Index at = 0; at < tables * table; ++at) {
    if (at % keys && f.maybe()) data[at] = -HUGE_VALF;
  }
  return {data, images / tables, table, own_heads > 1 ? own_queries * keys : 0, own_queries > 1 ? keys : 0};
}

void test_attention(Suite& suite, const std::string& name, Fixture& f, Index queries, Index keys, Index head_size,
                    float sharpness = 0) {
  const Index images = f.pick({1, 2}), key_heads = head_size > 100 ? 1 : f.pick({1, 2}), gap = f.pick({0, 3});
  const Index heads = key_heads * f.pick({1, 1, 2}), channels = heads * head_size, key_channels = key_heads * head_size;
  const auto view = [&](Index tokens, Index stride, Index width, float scale) {
    return f.activations((images * tokens - 1) * stride + width, scale);
  };
  const Index q_stride = channels + gap, k_stride = key_channels + 2 * gap, v_stride = key_channels + 3 * gap;
  const Attention op{view(queries, q_stride, channels, sharpness ? sharpness : float(f.pick({1, 10}))),
                     view(keys, k_stride, key_channels, 1),
                     view(keys, v_stride, key_channels, 1),
                     f.activations(images * queries * channels),
                     q_stride,
                     k_stride,
                     v_stride,
                     images,
                     queries,
                     keys,
                     heads,
                     key_heads,
                     head_size,
                     queries == keys && f.maybe(),
                     std::sqrt(float(head_size * f.pick({1, 2}))),
                     f.maybe() ? random_bias(f, images, heads, queries, keys) : ScoreBias{},
                     f.storage};
  suite.check("attention " + name, op, f, op.out, plain::evaluate(op));
}

void test_host_commands(Suite& suite) {
  std::vector<char> data(40);
  const Command commands[] = {Fill{2}, Await{0}, Spill{data.data(), 40, 24}, Restore{data.data(), 40, 0}};
  for (const Command& command : commands) suite.check_command(command, data);
}

void test_random_shapes(Suite& suite, unsigned seed) {
  const std::string name = "of seed " + std::to_string(seed);
  Fixture f(seed, Storage(seed / 3 % 3));
  test_linear(suite, name, f, random_shape(f));
  test_linear(suite, "even " + name, f, {2, 1, f.side(), f.pick({17, 21, 50}), f.pick({0, 11}), f.pick({61, 64})});
  test_conv(suite, name, f, random_shape(f), Resize(seed % 3));
  test_linear(suite, "in blocks " + name, f, {2, 1, 3, f.pick({21, 85}), 11, f.pick({7, 64})});
  test_conv(suite, "in blocks " + name, f, {1, 2, 3, f.pick({32, 64}), 0, f.channels()}, Resize(seed % 3));
  test_band(suite, name, f, Resize(seed % 3));
  test_pointwise(suite, name, f, random_shape(f));
  test_group_stats(suite, name, f, f.pick({3, 8, 13, 150}));
  test_norm(suite, name, f);
  test_rope(suite, name, f);
  const Index queries = f.pick({1, 5, 33, 101}), keys = f.pick({1, 77, 97, 193, queries, queries});
  test_attention(suite, name, f, queries, keys, f.pick({1, 7, 16, 40}));
  test_hadamard(suite, name, f);
  const Shape small{f.pick({1, 2}), f.pick({1, 3}), f.side(), f.pick({7, 32, 48, 70}), 0, f.channels()};
  test_exact_bytes(suite, name, f, small, seed % 2 ? 9 : 1, Blocks::none);
  test_emphasis(suite, name, f);
}

// Each is long along one axis, to cross the borders between blocks and to fill the scratch.
void test_large_shapes(Suite& suite, Storage storage) {
  Fixture f(unsigned(storage), storage);
  test_linear(suite, "with many rows", f, {2, 18, 15, 19, 0, 61});
  test_linear(suite, "with an odd count of chunks", f, {1, 1, 3, 650, 0, 5});
  test_linear(suite, "with many inputs", f, {1, 1, 38, 345, 350, 63});
  test_linear(suite, "with more outputs than one task takes", f, {1, 1, 2, 660, 0, 1663});
  test_conv(suite, "with many inputs", f, {2, 5, 7, 200, 135, 17}, Resize::none);
  test_conv(suite, "with many inputs, upsampled", f, {1, 4, 3, 330, 0, 5}, Resize::up);
  test_conv(suite, "with more outputs than one task carries", f, {1, 1, 2, 321, 0, 330}, Resize::none);
  test_linear(suite, "whose passes end within blocks", f, {1, 1, 2, 800, 0, 64});
  test_conv(suite, "whose passes end within blocks", f, {1, 2, 3, 352, 0, 17}, Resize::none);
  test_conv(suite, "with many squares", f, {1, 13, 101, 17, 0, 3}, Resize::none);
  test_conv(suite, "that fills the scratch", f, {100, 1, 1, 320, 0, 2}, Resize::none);
  test_conv(suite, "of many images", f, {250, 1, 1, 33, 0, 2}, Resize::down);
  test_conv(suite, "of a wide image", f, {1, 13, 199, 3, 0, 5}, Resize::down);
  test_exact_bytes(suite, "with many rows", f, {1, 1, 531, 32, 0, 17}, 1, Blocks::none);
  test_exact_bytes(suite, "with many inputs", f, {1, 1, 5, 810, 0, 33}, 1, Blocks::none);
  test_no_saturation(suite, f);
  if (storage == Storage::f32) {
    for (const Blocks type : {Blocks::q8_0, Blocks::q5_0, Blocks::q4_0, Blocks::int8}) {
      test_exact_bytes(suite, "taking codes as they are", f, {1, 1, 5, 64, 0, 35}, 1, type);
    }
    for (int type = int(Blocks::q2_k); type <= int(Blocks::q6_k); ++type) {
      test_linear(suite, "of K-quant " + std::to_string(type), f, {1, 1, 2, 256, 0, 20}, Blocks(type));
    }
  }
  test_pointwise(suite, "of many pixels", f, {2, 30, 31, 33, 7, 0});
  test_group_stats(suite, "of every slice", f, 64 * kStatsSlices + 41);
  test_attention(suite, "with many queries", f, 1100, 3, 5);
  test_attention(suite, "with as many queries as keys", f, 210, 210, 3);
  test_attention(suite, "with many keys", f, 3, 500, 80);
  if (storage == Storage::f32) test_attention(suite, "whose peak leaps in later blocks", f, 40, 500, 7, 60);
  test_attention(suite, "with the widest head", f, 2, 97, kMaxHeadSize);
}

}  // namespace
}  // namespace impasto

int main(int argc, char** argv) {
  impasto::Suite suite({argv + std::min(argc, 2), argv + argc});
  const int seeds = argc > 1 ? std::atoi(argv[1]) : 200;
  for (int seed = 0; seed < seeds; ++seed) impasto::test_random_shapes(suite, unsigned(seed));
#ifdef __SANITIZE_THREAD__
  constexpr int kStorages = 1;  // work is shared out alike in all
#else
  constexpr int kStorages = 3;
#endif
  for (int storage = 0; storage < kStorages; ++storage) impasto::test_large_shapes(suite, impasto::Storage(storage));
  impasto::test_host_commands(suite);
  return suite.report();
}
