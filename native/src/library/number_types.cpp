#include "library/number_types.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace impasto {
namespace {

using Byte = std::uint8_t;

template <class Number>
Number load_as(const void* from) {
  Number number;
  std::memcpy(&number, from, sizeof number);
  return number;
}

float from_bits(std::uint32_t bits) { return load_as<float>(&bits); }

// These two have no branch, so that loops over them are vectorised.
float from_half(std::uint32_t half) {
  const std::uint32_t shifted = (half & 0x7fff) << 13, exponent = half & 0x7c00;
  const float subnormal = float(int(half & 0x3ff)) * 0x1p-24f;
  const std::uint32_t normal = shifted + (exponent == 0x7c00 ? 224u << 23 : 112u << 23), is_small = 0u - !exponent;
  return from_bits((load_as<std::uint32_t>(&subnormal) & is_small) | (normal & ~is_small) | (half & 0x8000) << 16);
}

std::uint16_t to_half(float value) {
  const std::uint32_t bits = load_as<std::uint32_t>(&value), size = bits & 0x7fffffff;
  const float sum = from_bits(size) + 0.5f;  // the adder rounds a subnormal half into the lowest bits
  const std::uint32_t subnormal = load_as<std::uint32_t>(&sum) - 0x3f000000, is_small = 0u - (size < 113u << 23);
  const std::uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const std::uint32_t large = size > 0x7f800000 ? 0x7e00 : std::min(normal, 0x7c00u);
  return std::uint16_t((subnormal & is_small) | (large & ~is_small) | (bits >> 16 & 0x8000));
}

float half_at(const Byte* from) { return from_half(load_as<std::uint16_t>(from)); }
float bfloat_at(const Byte* from) { return from_bits(std::uint32_t{load_as<std::uint16_t>(from)} << 16); }
float e5m2_at(const Byte* from) { return from_half(std::uint32_t{*from} << 8); }
float e4m3_at(const Byte* from) {
  return (*from & 127) == 127 ? NAN : 256 * from_half(std::uint32_t((*from & 128) << 8 | (*from & 127) << 7));
}
template <class Number>
float number_at(const Byte* from) {
  return float(load_as<Number>(from));
}

template <float (*Read)(const Byte*), Index Size>
void decode_plain(const Byte* from, Index count, float* to) {
  for (Index at = 0; at < count; ++at) to[at] = Read(from + at * Size);
}

void encode_f32(const float* from, Index count, Byte* to) { std::memcpy(to, from, std::size_t(4 * count)); }

template <bool Brain>
void encode_16(const float* from, Index count, Byte* to) {
  for (Index at = 0; at < count; ++at) {
    // Only values that a file held in bfloat16 go back to it, so none needs rounding.
    const std::uint16_t bits = Brain ? std::uint16_t(load_as<std::uint32_t>(from + at) >> 16) : to_half(from[at]);
    std::memcpy(to + 2 * at, &bits, 2);
  }
}

int bits_of(int byte, int first, int count) { return byte >> first & ((1 << count) - 1); }

// Element i of one of GGUF's blocks, as an integer.
template <Blocks Type>
int code_of(const Byte* block, int i) {
  constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  const int run = i / 32, lane = i % 32;
  switch (Type) {
    case Blocks::q8_0:
      return std::int8_t(block[2 + i]);
    case Blocks::q2_k:
      return bits_of(block[16 + run / 4 * 32 + lane], run % 4 * 2, 2);
    case Blocks::q3_k:
      return bits_of(block[32 + run / 4 * 32 + lane], run % 4 * 2, 2) | bits_of(block[lane], run, 1) << 2;
    case Blocks::q4_k:
    case Blocks::q5_k:
      return bits_of(block[kFormat.bytes - 128 + run / 2 * 32 + lane], run % 2 * 4, 4) |
             (kFormat.bits == 5 ? bits_of(block[16 + lane], run, 1) << 4 : 0);
    case Blocks::q6_k:
      return bits_of(block[run / 4 * 64 + i % 64], run / 2 % 2 * 4, 4) |
             bits_of(block[128 + run / 4 * 32 + lane], run % 4 * 2, 2) << 4;
    default:
      return bits_of(block[kFormat.bytes - 16 + i % 16], i / 16 * 4, 4) |
             (kFormat.bits == 5 ? bits_of(block[2 * kFormat.halves + i / 8], i % 8, 1) << 4 : 0);
  }
}

// What the block's scale and minimum are multiplied by, for its 16 elements from 16 * part on.
std::pair<int, int> factors_of(Blocks type, const Byte* block, int part) {
  if (type == Blocks::q2_k) return {block[part] & 15, -(block[part] >> 4)};
  if (type == Blocks::q6_k) return {std::int8_t(block[192 + part]), 0};
  if (type == Blocks::q3_k) {
    return {
        (bits_of(block[96 + part % 8], part / 8 * 4, 4) | bits_of(block[104 + part % 4], part / 4 * 2, 2) << 4) - 32,
        0};
  }
  if (type != Blocks::q4_k && type != Blocks::q5_k) return {1, 1};
  const int run = part / 2, first = block[4 + run % 4], second = block[8 + run % 4], both = block[12 + run % 4];
  if (run < 4) return {first & 63, -(second & 63)};
  return {(both & 15) | first >> 6 << 4, -(both >> 4 | second >> 6 << 4)};
}

template <Blocks Type>
void decode_blocks(const Byte* from, Index blocks, float* to) {
  constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  constexpr int kZero = kFormat.halves == 2 || kFormat.bits == 8 ? 0 : 1 << (kFormat.bits - 1);
  for (; blocks > 0; --blocks, from += kFormat.bytes, to += kFormat.inputs) {
    const float scale = half_at(from + kFormat.halves_at);
    const float minimum = kFormat.halves == 2 ? half_at(from + kFormat.halves_at + 2) : 0;
    for (int part = 0; part < kFormat.inputs / 16; ++part) {
      const auto [of_scale, of_minimum] = factors_of(Type, from, part);
      for (int i = 16 * part; i < 16 * part + 16; ++i) {
        to[i] = scale * float(of_scale) * float(code_of<Type>(from, i) - kZero) + minimum * float(of_minimum);
      }
    }
  }
}

// A float's bits as an integer of the same order. Compilers vectorise the least of integers, but not of floats.
std::int32_t ordered(std::int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// The very blocks that the gguf package makes, and kernels/quantise.h too, which works only on whole packed weights.
template <Blocks Type>
void encode_block(const float* x, Byte* block) {
  constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  constexpr bool kHasMinimum = kFormat.halves == 2;
  constexpr int kLargest = (1 << kFormat.bits) - 1, kZero = kHasMinimum ? 0 : 1 << (kFormat.bits - 1);
  std::int32_t low = INT32_MAX, high = INT32_MIN;
  for (int i = 0; i < 32; ++i) {
    const std::int32_t own = ordered(load_as<std::int32_t>(x + i));
    low = std::min(low, own), high = std::max(high, own);
  }
  const float least = from_bits(std::uint32_t(ordered(low))), most = from_bits(std::uint32_t(ordered(high)));
  const auto is_extreme = [=](float each) { return std::abs(each) == most; };
  const float extreme = -least == most ? *std::find_if(x, x + 31, is_extreme) : -least > most ? least : most;
  float scale = kFormat.bits == 8 ? std::abs(extreme) / 127
                : kHasMinimum     ? (most - least) / kLargest
                                  : extreme / -kZero;
  if (!std::isfinite(most - least)) scale = NAN;  // it has to reach the result
  const float halves[] = {scale, least}, inverse = 1 / scale;
  encode_16<false>(halves, kFormat.halves, block);
  int codes[32] = {};
  for (int i = 0; std::isfinite(inverse) && i < 32; ++i) {
    const float scaled = (kHasMinimum ? x[i] - least : x[i]) * inverse;
    // Adding a little under a half and truncating rounds ties away from zero.
    codes[i] = kFormat.bits == 8 ? int(scaled + std::copysign(0x1.fffffep-2f, scaled))
                                 : std::min(int(scaled + (kZero + 0.5f)), kLargest);
  }
  if (kFormat.bits == 8) return void(std::copy_n(codes, 32, block + 2));
  for (int i = 0; i < 16; ++i) block[kFormat.bytes - 16 + i] = Byte((codes[i] & 15) | codes[i + 16] << 4);
  if (kFormat.bits != 5) return;
  std::uint32_t fifth_bits = 0;
  for (int i = 0; i < 32; ++i) fifth_bits |= std::uint32_t(codes[i] >> 4 & 1) << i;
  std::memcpy(block + 2 * kFormat.halves, &fifth_bits, 4);
}

template <Blocks Type>
void encode_blocks(const float* from, Index blocks, Byte* to) {
  for (Index at = 0; at < blocks; ++at) encode_block<Type>(from + 32 * at, to + kBlockFormats[int(Type)].bytes * at);
}

template <Blocks Type>
constexpr NumberType block_type(const char* name, int gguf, const char* packed_name) {
  constexpr BlockFormat kFormat = kBlockFormats[int(Type)];
  NumberType type{name, gguf, kFormat.inputs, kFormat.bytes, packed_name, Storage::f16, Type, decode_blocks<Type>, {}};
  if constexpr (kFormat.inputs == kBlockInputs) type.encode = encode_blocks<Type>;
  return type;
}

constexpr NumberType kTypes[] = {
    {"F32", 0, 1, 4, "float32", Storage::f32, Blocks::none, decode_plain<number_at<float>, 4>, encode_f32},
    {"F16", 1, 1, 2, "float16", Storage::f16, Blocks::none, decode_plain<half_at, 2>, encode_16<false>},
    {"BF16", 30, 1, 2, "bfloat16", Storage::bf16, Blocks::none, decode_plain<bfloat_at, 2>, encode_16<true>},
    {"F64", 28, 1, 8, nullptr, Storage::f32, Blocks::none, decode_plain<number_at<double>, 8>, nullptr},
    {"F8_E4M3", -1, 1, 1, nullptr, Storage::f16, Blocks::none, decode_plain<e4m3_at, 1>, nullptr},
    {"F8_E5M2", -1, 1, 1, nullptr, Storage::f16, Blocks::none, decode_plain<e5m2_at, 1>, nullptr},
    // A LoRA's alpha may be an integer.
    {"I64", 27, 1, 8, nullptr, Storage::f32, Blocks::none, decode_plain<number_at<std::int64_t>, 8>, nullptr},
    {"I32", 26, 1, 4, nullptr, Storage::f32, Blocks::none, decode_plain<number_at<std::int32_t>, 4>, nullptr},
    block_type<Blocks::q4_0>("Q4_0", 2, "q4_0"),
    block_type<Blocks::q4_1>("Q4_1", 3, "q4_1"),
    block_type<Blocks::q5_0>("Q5_0", 6, "q5_0"),
    block_type<Blocks::q5_1>("Q5_1", 7, "q5_1"),
    block_type<Blocks::q8_0>("Q8_0", 8, "q8_0"),
    block_type<Blocks::q2_k>("Q2_K", 10, "q2_k"),
    block_type<Blocks::q3_k>("Q3_K", 11, "q3_k"),
    block_type<Blocks::q4_k>("Q4_K", 12, "q4_k"),
    block_type<Blocks::q5_k>("Q5_K", 13, "q5_k"),
    block_type<Blocks::q6_k>("Q6_K", 14, "q6_k"),
};

}  // namespace

const NumberType &kFloat32 = kTypes[0], &kFloat16 = kTypes[1];

const NumberType* type_named(std::string_view name) {
  for (const NumberType& type : kTypes) {
    if (name == type.name || (type.packed_name && name == type.packed_name)) return &type;
  }
  return nullptr;
}

const NumberType* type_in_gguf(Index number) {
  for (const NumberType& type : kTypes) {
    if (type.gguf == number) return &type;
  }
  return nullptr;
}

}  // namespace impasto
