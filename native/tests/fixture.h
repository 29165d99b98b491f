// Seeded operands for one op. Each array is its own allocation of exactly its size, so that ASan sees a step outside.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <initializer_list>
#include <iterator>
#include <random>
#include <vector>

#include "packing.h"
#include "plain.h"
#include "runtime/commands.h"

namespace impasto {

class Fixture {
 public:
  Fixture(unsigned seed, Storage of_activations) : storage(of_activations), random_(seed) {}

  // The standard distributions differ between libraries, and a failing seed should fail everywhere.
  Index pick(std::initializer_list<Index> choices) { return choices.begin()[random_() % choices.size()]; }
  bool maybe() { return random_() % 5 < 2; }
  Index side() { return pick({1, 1, 2, 3, 5, 6, 8, 13}); }
  Index channels() { return pick({1, 3, 4, 7, 16, 20, 33, 48}); }

  float* values(Index count, float scale = 1, float offset = 0) {
    std::vector<float>& array = arrays_.emplace_back(count);
    for (float& x : array) x = offset + scale * noise();
    return array.data();
  }

  void* activations(Index count, float scale = 1, float offset = 0) {
    if (storage == Storage::f32) return values(count, scale, offset);
    std::vector<std::uint16_t>& array = narrow_arrays_.emplace_back(count);
    for (std::uint16_t& x : array) x = narrow(offset + scale * noise(), storage);
    return array.data();
  }

  // With gaps after rows and images. Without `pixels`, an image's pixels share one row.
  Rows rows(Index images, Index pixels, Index channels) {
    const Index stride = pixels ? channels + pick({0, 3}) : 0,
                image = pixels ? (pixels - 1) * stride + channels : channels;
    const Index image_stride = image + pick({0, 5});
    return {activations((images - 1) * image_stride + image), image_stride, stride};
  }
  Rows maybe_rows(Index images, Index pixels, Index channels) {
    return maybe() ? rows(images, pixels, channels) : Rows{};
  }

  Input input(Index images, Index height, Index width, Index x_channels, Index tail_channels) {
    const Index pixels = images * height * width;
    return {activations(pixels * x_channels),
            tail_channels ? activations(pixels * tail_channels) : nullptr,
            maybe() ? values(images * 2 * (x_channels + tail_channels)) : nullptr,
            images,
            height,
            width,
            x_channels,
            tail_channels,
            maybe(),
            false,
            storage};
  }

  // Without a bias. A residual lies in `out` itself about half the time.
  Output output(Index images, Index height, Index width, Index channels, Activation activation) {
    const Index count = images * height * width * channels, stride = channels + pick({0, 5});
    Output out{activations(count), nullptr, nullptr,    nullptr, images,  height, width,
               channels,           stride,  activation, storage, nullptr, stride};
    if (maybe()) out.image_bias = activations((images - 1) * stride + channels);
    if (maybe()) out.residual = maybe() ? out.out : activations(count);
    return out;
  }

  // Multiples of 2^-10 with eight bits at most, which every stored type holds exactly.
  void make_weights(Index outputs, Index inputs, Index taps, bool gated) {
    const Blocks blocks = inputs % kBlockInputs ? Blocks::none : Blocks(random_() % (int(Blocks::q4_1) + 1));
    layout_ = {outputs, inputs, taps, 0, Storage(pick({0, 1, 2})), gated, blocks};
    weights.resize(outputs * inputs * taps);
    for (float& x : weights) x = float(Index(random_() % 511) - 255) / 1024;
    blocks_.clear();
    for (Index row = 0; blocks != Blocks::none && row < outputs * taps; ++row) {
      for (Index input = 0; input < inputs; input += kBlockInputs) {
        make_block(&weights[(row / taps * inputs + input) * taps + row % taps], taps);
      }
    }
    quantises_ = blocks != Blocks::none && maybe();
    split_ = random_() % outputs;
  }

  // Random bytes as a matrix of this type, but for scales that keep its values small.
  void make_random_blocks(Index outputs, Index inputs, bool gated, Blocks blocks) {
    const BlockFormat format = kBlockFormats[int(blocks)];
    blocks_.clear();
    for (Index output = 0; output < outputs; ++output) {
      const float scale = float(pick({2, 3})) / 1024;
      blocks_.insert(blocks_.end(), as_bytes(&scale), as_bytes(&scale) + format.row_bytes);
      for (Index at = 0; at < inputs / format.inputs * format.bytes; ++at) {
        const Index in_halves = at % format.bytes - format.halves_at;
        const bool holds_exponent = in_halves > 0 && in_halves < 2 * format.halves && in_halves % 2;
        blocks_.push_back(std::uint8_t(holds_exponent ? (random_() & 0x83) | 0x08 : random_()));
      }
    }
    layout_ = {outputs, inputs, 1, 0, Storage::f32, gated, blocks};
    quantises_ = false, split_ = random_() % outputs;
    weights.clear();
    for (Index at = 0; at < outputs * inputs; ++at) {
      weights.push_back(plain::weight(&blocks_[at / inputs * (blocks_.size() / outputs)], blocks, at % inputs));
    }
  }

  // Weights that int8 holds exactly, as floats.
  void make_byte_weights(Index outputs, Index inputs, Index taps) {
    layout_ = {outputs, inputs, taps, 0, Storage(pick({0, 1, 2})), false, Blocks::none};
    quantises_ = false, split_ = random_() % outputs;
    weights.resize(outputs * inputs * taps);
    for (Index row = 0; row < outputs * taps; ++row) {
      const std::vector<float> values = byte_row(inputs, false);
      for (Index input = 0; input < inputs; ++input)
        weights[(row / taps * inputs + input) * taps + row % taps] = values[input];
    }
  }

  // An input that int8 holds exactly, even where neighbours have to lie close together.
  Input byte_input(Index images, Index height, Index width, Index channels) {
    void* const x = activations(images * height * width * channels);
    for (Index at = 0; at < images * height * width * channels;) {
      for (const float value : byte_row(channels, true)) put(x, at++, 8 * value);
    }
    return {x, nullptr, nullptr, images, height, width, channels, 0, false, false, storage};
  }

  void put(void* array, Index at, float value) const {
    if (storage == Storage::f32) static_cast<float*>(array)[at] = value;
    if (storage != Storage::f32) static_cast<std::uint16_t*>(array)[at] = narrow(value, storage);
  }

  PackedWeights pack(const KernelSet& kernels, ThreadPool& pool) {
    layout_.panel_width = kernels.panel_width;
    WeightLayout plain = layout_;
    plain.blocks = Blocks::none;
    packed_ = packed_as(quantises_ ? plain : layout_, pool);
    if (quantises_) {
      std::vector<float> blocks(packed_bytes(layout_) / sizeof(float));
      const Index elements = Index(packed_.size()) * (plain.storage == Storage::f32 ? 1 : 2);
      kernels.quantise({packed_.data(), blocks.data(), elements, plain.taps, plain.storage, layout_.blocks}, pool);
      packed_ = std::move(blocks);
    }
    return {packed_.data(), layout_.storage, layout_.blocks};
  }

  std::vector<Buffer> arrays() {
    std::vector<Buffer> all{{packed_.data(), Index(packed_.size()) * 4}};
    for (std::vector<float>& array : arrays_) all.push_back({array.data(), Index(array.size()) * 4});
    for (std::vector<std::uint16_t>& array : narrow_arrays_) all.push_back({array.data(), Index(array.size()) * 2});
    return all;
  }

  const Storage storage;
  std::vector<float> weights;

 private:
  static const std::uint8_t* as_bytes(const void* data) { return static_cast<const std::uint8_t*>(data); }

  // Blocks of whole numbers up to 127, times a power of two. A fifth of the blocks hold only the largest size.
  std::vector<float> byte_row(Index count, bool pairs_share_sign) {
    std::vector<float> row(count);
    float scale = 0, sign = 0;
    bool extreme = false;
    for (Index at = 0; at < count; ++at) {
      if (at % kBlockInputs == 0) scale = float(pick({1, 2, 4})) / 2048, extreme = random_() % 5 == 0;
      if (at % 2 == 0 || !pairs_share_sign) sign = float(pick({-1, 1}));
      row[at] = sign * scale * float(extreme || at % kBlockInputs == 0 ? 127 : random_() % 128);
    }
    return row;
  }

  // Numbers that a block holds exactly, and that block as GGUF stores it. The first two span the whole range, so
  // quantising the numbers gives the block again.
  void make_block(float* values, Index step) {
    const BlockFormat format = kBlockFormats[int(layout_.blocks)];
    const bool has_minimum = format.halves == 2;
    const int largest = format.bits == 8 ? 127 : (1 << format.bits) - 1;
    const int least = format.bits == 8 ? -127 : 0, zero = format.bits == 8 ? 0 : (largest + 1) / 2;
    const float scale = float(pick({1, 2})) / float(8 << format.bits);
    const float origin = -scale * float(has_minimum ? zero + pick({-3, 2}) : zero);
    const std::uint16_t header[] = {narrow(scale, Storage::f16), narrow(origin, Storage::f16)};
    blocks_.resize(blocks_.size() + format.bytes);
    std::uint8_t* const block = &blocks_[blocks_.size() - format.bytes];
    std::uint8_t *const fifth_bits = block + (has_minimum ? 4 : 2), *const codes = fifth_bits + 4 * (format.bits == 5);
    std::memcpy(block, header, fifth_bits - block);
    for (int i = 0; i < kBlockInputs; ++i) {
      const int code = i == 0 ? least : i == 1 ? largest : least + int(random_() % (largest - least + 1));
      values[i * step] = origin + scale * float(code);
      if (format.bits == 8) codes[i] = std::uint8_t(code);
      if (format.bits != 8) codes[i % 16] |= (code & 15) << i / 16 * 4;
      if (format.bits == 5) fifth_bits[i / 8] |= code >> 4 << i % 8;
    }
  }

  // Packs in two parts, as a stack of tensors is.
  std::vector<float> packed_as(const WeightLayout& layout, ThreadPool& pool) const {
    std::vector<float> packed(packed_bytes(layout) / sizeof(float));
    const Index row = layout_.inputs * layout_.taps;
    std::vector<std::uint16_t> halves;
    for (const float x : weights) halves.push_back(narrow(x, layout_.storage));
    const auto rows = [&](Index first) -> const void* {
      if (layout.blocks != Blocks::none) return blocks_.data() + first * (Index(blocks_.size()) / layout.outputs);
      if (layout_.storage == Storage::f32) return weights.data() + first * row;
      return halves.data() + first * row;
    };
    pack_rows(layout, rows(split_), split_, layout.outputs - split_, packed.data(), pool);
    pack_rows(layout, rows(0), 0, split_, packed.data(), pool);
    return packed;
  }

  float noise() { return float(random_() % 65536) / 16384 - 2; }

  // Truncates. No value here is subnormal.
  static std::uint16_t narrow(float x, Storage to) {
    std::uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    if (to == Storage::bf16 || x == 0) return std::uint16_t(bits >> 16);
    return std::uint16_t((bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
  }

  std::mt19937 random_;
  std::deque<std::vector<float>> arrays_;
  std::deque<std::vector<std::uint16_t>> narrow_arrays_;
  WeightLayout layout_{};
  Index split_ = 0;
  std::vector<std::uint8_t> blocks_;
  bool quantises_ = false;
  std::vector<float> packed_;
};

}  // namespace impasto
