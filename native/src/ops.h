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

// Quantised weights: GGUF's types, in which a block of inputs shares a scale, and bytes with one scale for each output.
// Quantise makes the first five.
enum class Blocks { none, q8_0, q5_0, q5_1, q4_0, q4_1, q2_k, q3_k, q4_k, q5_k, q6_k, int8 };
constexpr Index kBlockInputs = 32;  // of the smallest blocks

struct BlockFormat {
  int bits;
  Index inputs, bytes;
  Index halves_at, halves;  // where its float16 numbers lie: a scale, and then perhaps one for the minimum
  Index row_bytes;          // before an output's blocks: its float32 scale, if it has one
};
constexpr BlockFormat kBlockFormats[] = {{},
                                         {8, 32, 34, 0, 1, 0},
                                         {5, 32, 22, 0, 1, 0},
                                         {5, 32, 24, 0, 2, 0},
                                         {4, 32, 18, 0, 1, 0},
                                         {4, 32, 20, 0, 2, 0},
                                         {2, 256, 84, 80, 2, 0},
                                         {3, 256, 110, 108, 1, 0},
                                         {4, 256, 144, 0, 2, 0},
                                         {5, 256, 176, 0, 2, 0},
                                         {6, 256, 210, 208, 1, 0},
                                         {8, 32, 32, 0, 0, 4}};

// In the order of graph/activations.py. geglu, for Linear only, halves the channels: the first half times gelu of the
// second.
enum class Activation { none, geglu, silu, gelu, quick_gelu, gelu_tanh, tanh };

// strassen is always in float32 arithmetic, and multiplies sizes that it cannot halve plainly. int8 rounds both
// operands to bytes, in blocks of kBlockInputs; an instruction set that cannot multiply bytes runs it in float32.
enum class LinearKernel { native, strassen, int8 };

// winogradN is F(NxN, 3x3), for stride 1 only. int8 is im2col, with the arithmetic of LinearKernel's.
enum class ConvKernel { direct, im2col, winograd2, winograd4, winograd6, int8 };

// What an op reads: x and tail joined along their channels, times affine[image][0] plus affine[image][1], then SiLU.
struct Input {
  const void* x;        // [images][height][width][x_channels]
  const void* tail;     // [images][height][width][tail_channels]
  const float* affine;  // [images][2][x_channels + tail_channels]
  Index images, height, width, x_channels, tail_channels;
  bool silu;
  bool upsample;  // pixel (y, x) is read from (y / 2, x / 2); a side of the output that is odd drops the last
  Storage storage;
  Index skip = 0;  // for a band of a convolution: the rows, after upsampling, that lie above those of the output
};

// What an op writes: activation(result + bias) * gate + image_bias + residual. `residual` may be `out` itself.
struct Output {
  void* out;               // [images][height][width][channels]
  const float* bias;       // [channels], or twice that for geglu
  const void* image_bias;  // [images][image_bias_stride]
  const void* residual;    // shaped as `out`
  Index images, height, width, channels, image_bias_stride;
  Activation activation;
  Storage storage;
  const void* gate;  // [images][gate_stride], for Linear only
  Index gate_stride;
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
  LinearKernel kernel;
};

// 3x3, with `pad` zeros above and to the left. Takes no activation.
struct Conv {
  Input input;
  PackedWeights weights;
  Output output;
  Index stride, pad;
  ConvKernel kernel;
};

// Rows of channels that may be part of a larger array. With a `stride` of 0, all of an image's pixels share one row.
struct Rows {
  const void* data;
  Index image_stride, stride;
};

// v = activation(x and tail joined, times affine[image][0] plus affine[image][1]);
// v *= slopes[channel], or `slope`, where it is negative;
// out = v * times * (1 + scale) + shift + y * gate * factor * *gain.
// `out` may be `x` itself if their shapes agree.
struct Pointwise {
  Rows x, tail, times, scale, shift, y, gate, out;
  const float *affine, *slopes, *gain;
  Index images, height, width, channels;  // of `out`
  Index x_width, x_channels;
  bool upsample;  // pixel (y, x) of x and tail is read from (y / 2, x / 2)
  bool repeat;    // image i of x and tail is read from image i / 2
  Activation activation;
  float slope, factor;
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
  // For a picture in bands. Moments are [images][count of pixels, mean, variance][groups].
  const float* earlier = nullptr;  // the moments of the bands before, which count too
  bool running = false;            // `affine` gets the moments so far instead
};

// Each image is summed in at most this many slices, whatever the count of threads.
constexpr Index kStatsSlices = 32;

// Normalises each head of each token, then out = (that * gain + bias) * (1 + scale) + shift.
struct Norm {
  Rows x, scale, shift;
  const float *gain, *bias;  // [head_size]
  void* out;
  Index images, tokens, heads, head_size;
  bool rms;  // the mean is taken to be zero
  float eps;
  Storage storage;
};

// Rotates pairs of channels in each head: neighbours, or with `halves` those that are half a head apart.
struct Rope {
  Rows x;
  const float* rotations;  // [tables][tokens][head_size / 2][cosine, sine]; runs of images share a table
  void* out;
  Index images, tables, tokens, heads, head_size;
  bool halves;
  Storage storage;
};

// Multiplies each run of `size` elements by ConvRot's Hadamard matrix. `size` is 16, 64 or 256.
struct Hadamard {
  const void* x;
  void* out;
  Index runs, size;
  Storage storage;
};

// Multiplies each pixel by its level, from 0 to 1: where its channels' sum lies in the range of its image's.
struct Emphasis {
  const void* x;
  void* out;
  Index images, pixels, channels;
  Storage storage;
};

// What is added to attention's scores, in rows of one number for each key. A stride of 0 shares a row.
struct ScoreBias {
  const float* data;
  Index images_per_table, table_stride, head_stride, query_stride;
};

// softmax(q k^T / divisor + bias) v. The strides are between tokens; `out` is contiguous. Runs of heads share one of
// the `key_heads` of k and v.
struct Attention {
  const void *q, *k, *v;
  void* out;
  Index q_stride, k_stride, v_stride;
  Index images, queries, keys, heads, key_heads, head_size;
  bool causal;
  float divisor;
  ScoreBias bias;
  Storage storage;
};

// What every kernel can block for within a thread's scratch. Stable Diffusion's widest are 512 and 2,560.
constexpr Index kMaxHeadSize = 2048;
constexpr Index kMaxNormChannels = 1 << 16;

}  // namespace impasto
