// What the kernels compute. A null pointer means "not used". Activations have their channels last, and those behind
// a void pointer are of the type that their struct's `storage` names.
//
// This header is compiled for every instruction set, so it holds plain data and no functions: see kernels/kernels.cpp.
#pragma once

#include <cstddef>

namespace impasto {

using Index = std::ptrdiff_t;

// Channels are read in chunks of one cache line of floats.
constexpr Index kChunk = 16;

enum class Storage { f32, f16, bf16 };

// GGUF's quantised types, in which a block of inputs shares a scale.
enum class Blocks { none, q8_0, q5_0, q5_1, q4_0, q4_1 };
constexpr Index kBlockInputs = 32;

// A block holds a float16 scale, perhaps a float16 minimum, the fifth bits if there are any, and the other bits.
struct BlockFormat {
  int bits;
  bool has_minimum;
  Index bytes;
};
constexpr BlockFormat kBlockFormats[] = {{},           {8, false, 34}, {5, false, 22}, {5, true, 24}, {4, false, 18},
                                         {4, true, 20}};

// geglu halves the channels: the first half times gelu of the second.
enum class Activation { none, silu, gelu, quick_gelu, geglu };

// winogradN is F(NxN, 3x3), for stride 1 only.
enum class ConvKernel { direct, im2col, winograd2, winograd4, winograd6 };

// What an op reads: x and tail joined along their channels, times affine[image][0] plus affine[image][1], then SiLU.
struct Input {
  const void* x;        // [images][height][width][x_channels]
  const void* tail;     // [images][height][width][tail_channels]
  const float* affine;  // [images][2][x_channels + tail_channels]
  Index images, height, width, x_channels, tail_channels;
  bool silu;
  bool upsample;  // pixel (y, x) is read from (y / 2, x / 2), up to the output's size
  Storage storage;
};

// What an op writes: activation(result + bias) + image_bias + residual. `residual` may be `out` itself.
struct Output {
  void* out;               // [images][height][width][channels]
  const float* bias;       // [channels], or twice that for geglu
  const void* image_bias;  // [images][image_bias_stride]
  const void* residual;    // shaped as `out`
  Index images, height, width, channels, image_bias_stride;
  Activation activation;
  Storage storage;
};

// A matrix or a 3x3 filter bank, as `pack_rows` lays it out.
struct PackedWeights {
  const void* data;
  Storage storage;  // unless there are blocks
  Blocks blocks;
};

// Packed weights, whose count of inputs is a multiple of kBlockInputs, to packed blocks.
struct Quantise {
  const void* packed;
  void* out;
  Index elements, taps;  // the padding counts
  Storage storage;
  Blocks blocks;
};

struct Linear {
  Input input;
  PackedWeights weights;
  Output output;
  bool strassen;  // always in float32 arithmetic; sizes that it cannot halve are multiplied plainly
};

// 3x3, with `pad` zeros above and to the left. Takes no activation.
struct Conv {
  Input input;
  PackedWeights weights;
  Output output;
  Index stride, pad;
  ConvKernel kernel;
};

// The input, passed to the output with no product between and no bias. Where the output has more images, each input
// image is repeated in a row. `out` may be `x` itself if their shapes agree.
struct Copy {
  Input input;
  Output output;
};

// x where it is positive, else x times its channel's entry of `slopes`, or times `slope`. `out` may be `x` itself.
struct Rectify {
  const void* x;
  const float* slopes;
  void* out;
  Index rows, channels;
  float slope;
  Storage storage;
};

// x + y * scale * *gain. `out` may be `x` itself.
struct AddScaled {
  const void *x, *y;
  const float* gain;
  void* out;
  Index rows, channels;
  float scale;
  Storage storage;
};

// A group norm of input + image_bias, written as the `affine` that another op's Input applies.
struct GroupStats {
  Input input;             // x and tail only
  const void* image_bias;  // [images][image_bias_stride], stored as the input is
  Index image_bias_stride;
  const float *gain, *bias;
  Index groups;
  float eps;
  double* partials;  // room for [images][kStatsSlices][groups][2]
  float* affine;
};

// Each image is summed in at most this many slices, whatever the count of threads.
constexpr Index kStatsSlices = 32;

struct LayerNorm {
  const void* x;
  const float *gain, *bias;
  void* out;
  Index rows, channels;
  float eps;
  Storage storage;
};

// softmax(q k^T / sqrt(head_size)) v. The strides are between tokens; `out` is contiguous.
struct Attention {
  const void *q, *k, *v;
  void* out;
  Index q_stride, k_stride, v_stride;
  Index images, queries, keys, heads, head_size;
  bool causal;
  Storage storage;
};

// What every kernel can block for within a thread's scratch. Stable Diffusion's widest are 512 and 2,560.
constexpr Index kMaxHeadSize = 2048;
constexpr Index kMaxNormChannels = 1 << 16;

}  // namespace impasto
