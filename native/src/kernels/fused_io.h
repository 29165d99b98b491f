// Reading an Input and writing an Output: every fusion is implemented here, once.
#pragma once

#include "blocking.h"
#include "stored.h"
#include "vector_math.h"

namespace impasto {
namespace {

IMPASTO_INLINE Index channels_of(const Input& in) { return in.x_channels + in.tail_channels; }
IMPASTO_INLINE Index chunks_of(const Input& in) { return divide_up(channels_of(in), kChunk); }

// Pixels are numbered across all images.
struct Pixel {
  Index image, index;
};
constexpr Pixel kPadding{0, -1};

// What a convolution sees at (y, x) of an image, before padding is counted.
IMPASTO_INLINE Pixel pixel_at(const Input& in, const Output& out, Index image, Index y, Index x) {
  const Index height = in.upsample ? 2 * in.height - (out.height & 1) : in.height;
  const Index width = in.upsample ? out.width : in.width;
  y += in.skip;
  if (y < 0 || y >= height || x < 0 || x >= width) return kPadding;
  return {image, (image * in.height + (y >> in.upsample)) * in.width + (x >> in.upsample)};
}

IMPASTO_NOINLINE Vec load_straddling(const Input& in, Index pixel, Index channel) {
  const Index from_x = max<Index>(in.x_channels - channel, 0), in_tail = channel + from_x - in.x_channels;
  float lanes[2 * kLanes];
  store(lanes, load_few({in.x, in.storage}, pixel * in.x_channels + channel, from_x));
  store(lanes + from_x, load({in.tail, in.storage}, pixel * in.tail_channels + in_tail, in.tail_channels - in_tail));
  return load(lanes);
}

// One vector of x and tail joined, with zeros past their end.
IMPASTO_INLINE Vec load_joined(const Input& in, Index pixel, Index channel) {
  const Index in_tail = channel - in.x_channels;
  if (in_tail + kLanes <= 0) return load({in.x, in.storage}, pixel * in.x_channels + channel);
  if (in_tail < 0 || in_tail + kLanes > in.tail_channels) return load_straddling(in, pixel, channel);
  return load({in.tail, in.storage}, pixel * in.tail_channels + in_tail);
}

// One vector of the input, with zeros past its last channel.
IMPASTO_INLINE Vec read(const Input& in, Pixel pixel, Index channel) {
  Vec x = load_joined(in, pixel.index, channel);
  const Index channels = channels_of(in), left = channels - channel;
  if (in.affine && left > 0) {
    const float* scale = in.affine + pixel.image * 2 * channels + channel;
    x = x * load(scale, left) + load(scale + channels, left);
  }
  return in.silu ? silu(x) : x;
}

template <Index Chunks>
IMPASTO_INLINE void read_batch(Stored from, Index start, const float* affine, Index channel, Index channels,
                               bool activated, float* to, Index to_step) {
  using Vectors = Batch<Chunks * kChunk / kLanes>;
  Vectors x;
  IMPASTO_UNROLL
  for (Index at = 0; at < Chunks * kChunk; at += kLanes) x.members[at / kLanes] = load(from, start + at);
  if (affine) x = x * Vectors::from(affine + channel) + Vectors::from(affine + channels + channel);
  if (activated) x = silu(x);
  IMPASTO_UNROLL
  for (Index at = 0; at < Chunks * kChunk; at += kLanes) {
    store(to + at / kChunk * to_step + at % kChunk, x.members[at / kLanes]);
  }
}

// The chunks of a pixel that lie wholly in x or wholly in tail, starting at `chunk`.
struct Run {
  Stored array;
  Index start, chunks;
};

IMPASTO_INLINE Run run_at(const Input& in, Index pixel, Index chunk) {
  const Index channel = chunk * kChunk, in_tail = channel - in.x_channels;
  if (in_tail < 0) return {{in.x, in.storage}, pixel * in.x_channels + channel, -in_tail / kChunk};
  return {{in.tail, in.storage}, pixel * in.tail_channels + in_tail, (in.tail_channels - in_tail) / kChunk};
}

// Some chunks of one pixel of the input, written `to_step` floats apart.
void read_chunks(const Input& in, Pixel pixel, Range chunks, float* to, Index to_step) {
  constexpr Index kBatchChunks = 4 * kLanes / kChunk;
  const Index channels = channels_of(in);
  const float* const affine = in.affine ? in.affine + pixel.image * 2 * channels : nullptr;
  const bool activated = in.silu;
  for (Index chunk = chunks.begin; chunk < chunks.end();) {
    const Run run = pixel.index < 0 ? Run{} : run_at(in, pixel.index, chunk);
    const Index end = min(chunk + run.chunks, chunks.end());
    Index from = run.start;
    for (; chunk + kBatchChunks <= end;
         chunk += kBatchChunks, from += kBatchChunks * kChunk, to += kBatchChunks * to_step) {
      read_batch<kBatchChunks>(run.array, from, affine, chunk * kChunk, channels, activated, to, to_step);
    }
    for (; chunk < end; ++chunk, from += kChunk, to += to_step) {
      read_batch<1>(run.array, from, affine, chunk * kChunk, channels, activated, to, to_step);
    }
    if (run.chunks > 0) continue;
    for (Index lane = 0; lane < kChunk; lane += kLanes) {
      store(to + lane, pixel.index < 0 ? Vec{} : read(in, pixel, chunk * kChunk + lane));
    }
    ++chunk;
    to += to_step;
  }
}

IMPASTO_INLINE void prefetch_chunks(const Input& in, Pixel pixel, Range chunks) {
  if (pixel.index < 0) return;
  const Run run = run_at(in, pixel.index, chunks.begin);
  prefetch(run.array, run.start, min(run.chunks, chunks.size) * kChunk);
}

// `channel` counts along the bias, and `left` is how many of the vector's lanes exist.
IMPASTO_INLINE Vec bias_at(const Output& out, Index channel, Index left) {
  return out.bias ? load(out.bias + channel, left) : Vec{};
}

IMPASTO_INLINE Vec image_bias_at(const Output& out, Index image, Index channel) {
  if (!out.image_bias) return Vec{};
  return load({out.image_bias, out.storage}, image * out.image_bias_stride + channel, out.channels - channel);
}

// x * (1 + scale) + shift, where a null row is left out.
IMPASTO_INLINE Vec modulate(Vec x, Stored scale, Stored shift, Index channel, Index left) {
  if (scale.data) x *= 1 + load(scale, channel, left);
  return shift.data ? x + load(shift, channel, left) : x;
}

// Stores one vector whose bias and activation have been applied.
IMPASTO_INLINE void write(const Output& out, Pixel pixel, Index channel, Vec x) {
  const Index at = pixel.index * out.channels + channel, left = out.channels - channel;
  if (out.gate) x *= load({out.gate, out.storage}, pixel.image * out.gate_stride + channel, left);
  if (out.image_bias) x += image_bias_at(out, pixel.image, channel);
  if (out.residual) x += load({out.residual, out.storage}, at, left);
  store({out.out, out.storage}, at, x, left);
}

// For a panel's worth of channels. Such short pieces of rows are too far apart for the CPU to see them coming.
IMPASTO_INLINE void prefetch_panel(const Output& out, Index pixel, Index channel) {
  const Index at = Stored{out.out, out.storage}.bytes(pixel * out.channels + channel);
  IMPASTO_UNROLL
  for (Index line = 0; line < kPanel * Index{sizeof(float)}; line += kLineBytes) {
    prefetch(out.out, at + line);
    if (out.residual) prefetch(out.residual, at + line);
  }
}

}  // namespace
}  // namespace impasto
