// Group, layer and RMS norms. Variances are sums of squared distances from a mean, never a difference of two large
// sums.
#pragma once

#include "fused_io.h"

namespace impasto {
namespace {

// Each channel's statistics over some pixels. Values are taken from the first pixel's, `origin`, so that a large mean
// costs the running sums no precision.
struct ChannelMoments {
  float *origin, *mean, *squares;
};
static_assert(3 * round_up(kMaxNormChannels, kLanes) <= kScratchFloats);

// Merges `Count` more pixels into the `seen` before them (Chan, Golub and LeVeque, 1979).
template <Index Count>
IMPASTO_INLINE void add_pixels(const Input& in, Index first, Index seen, const ChannelMoments& moments) {
  const float share = float(Count) / float(seen + Count), weight = float(seen) * share;
  for (Index channel = 0; channel < channels_of(in); channel += kLanes) {
    Vec x[Count], mean{}, squares{};
    IMPASTO_UNROLL
    for (Index i = 0; i < Count; ++i) {
      x[i] = load_joined(in, first + i, channel) - load(moments.origin + channel);
      mean += x[i];
    }
    mean *= 1.0f / Count;
    IMPASTO_UNROLL
    for (Index i = 0; i < Count; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const Vec before = load(moments.mean + channel), change = mean - before;
    store(moments.mean + channel, before + change * share);
    store(moments.squares + channel, load(moments.squares + channel) + squares + change * change * weight);
  }
}

double added_to(const GroupStats& op, Index image, Index channel) {
  return op.image_bias ? load_few({op.image_bias, op.input.storage}, image * op.image_bias_stride + channel, 1)[0] : 0;
}

// Writes each group's mean and variance over some pixels of one image.
void slice_stats(const GroupStats& op, Index image, Range pixels, double* results, float* scratch) {
  constexpr Index kBatch = 8;
  const Input in = op.input;
  const Index padded = round_up(channels_of(in), kLanes), width = channels_of(in) / op.groups;
  const ChannelMoments moments{scratch, scratch + padded, scratch + 2 * padded};
  for (Index channel = 0; channel < padded; channel += kLanes) {
    store(moments.origin + channel, load_joined(in, pixels.begin, channel));
    store(moments.mean + channel, Vec{});
    store(moments.squares + channel, Vec{});
  }
  Index seen = 0;
  for (; seen + kBatch <= pixels.size; seen += kBatch) add_pixels<kBatch>(in, pixels.begin + seen, seen, moments);
  for (; seen < pixels.size; ++seen) add_pixels<1>(in, pixels.begin + seen, seen, moments);

  const auto mean_of = [&](Index channel) {
    return added_to(op, image, channel) + moments.origin[channel] + moments.mean[channel];
  };
  for (Index group = 0; group < op.groups; ++group) {
    double mean = 0, within = 0, between = 0;
    for (Index channel = group * width; channel < (group + 1) * width; ++channel) mean += mean_of(channel);
    mean /= double(width);
    for (Index channel = group * width; channel < (group + 1) * width; ++channel) {
      within += moments.squares[channel];
      between += (mean_of(channel) - mean) * (mean_of(channel) - mean);
    }
    results[2 * group] = mean;
    results[2 * group + 1] = (within / double(pixels.size) + between) / double(width);
  }
}

void write_affine(const GroupStats& op, Index image, const Split& slices, const double* results) {
  const Index channels = channels_of(op.input), width = channels / op.groups;
  const double pixels = double(op.input.height * op.input.width);
  for (Index group = 0; group < op.groups; ++group) {
    const auto result = [&](Index slice) { return results + 2 * (slice * op.groups + group); };
    double mean = 0, variance = 0;
    for (Index slice = 0; slice < slices.parts; ++slice) mean += double(slices[slice].size) * result(slice)[0];
    mean /= pixels;
    for (Index slice = 0; slice < slices.parts; ++slice) {
      const double distance = result(slice)[0] - mean;
      variance += double(slices[slice].size) * (result(slice)[1] + distance * distance);
    }
    double seen = pixels;
    if (op.earlier) {
      const float* const earlier = op.earlier + image * 3 * op.groups + group;
      const double before = earlier[0], distance = earlier[op.groups] - mean;
      seen += before;
      variance += before * (earlier[2 * op.groups] + distance * distance * pixels / seen);
      mean += distance * before / seen;
    }
    if (op.running) {
      float* const moments = op.affine + image * 3 * op.groups + group;
      moments[0] = float(seen), moments[op.groups] = float(mean), moments[2 * op.groups] = float(variance / seen);
      continue;
    }
    float* const affine = op.affine + image * 2 * channels;
    const double inverse = 1 / __builtin_sqrt(variance / seen + op.eps);
    for (Index channel = group * width; channel < (group + 1) * width; ++channel) {
      const double added = added_to(op, image, channel);
      affine[channel] = float(op.gain[channel] * inverse);
      affine[channels + channel] = float(op.bias[channel] + (added - mean) * affine[channel]);
    }
  }
}

void group_stats(const GroupStats& op, ThreadPool& pool) {
  constexpr Index kLeastPixels = 64;  // of a slice, to be worth its merging
  const Index pixels = op.input.height * op.input.width;
  const Split slices(pixels, min(kStatsSlices, divide_up(pixels, kLeastPixels)));
  parallel_for(pool, op.input.images * slices.parts, [&](Index task, float* scratch) {
    const Index image = task / slices.parts;
    const Range slice = slices[task % slices.parts];
    slice_stats(op, image, {image * pixels + slice.begin, slice.size}, op.partials + task * op.groups * 2, scratch);
  });
  parallel_for(pool, op.input.images, [&](Index image, float*) {
    write_affine(op, image, slices, op.partials + image * slices.parts * op.groups * 2);
  });
}

// The sum of term(x[i]) over a row. Four running sums hide the latency of addition.
template <class Term>
IMPASTO_INLINE float sum_row(const float* x, Index count, Term term) {
  Vec sums[4] = {};
  Index at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    IMPASTO_UNROLL
    for (Index i = 0; i < 4; ++i) sums[i] += term(load(x + at + i * kLanes));
  }
  for (; at + kLanes <= count; at += kLanes) sums[0] += term(load(x + at));
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; at < count; ++at) sum += term(x[at]);
  return sum;
}

IMPASTO_INLINE void norm_head(const Norm& op, Index image, Index token, Index head, float* scratch) {
  const Index size = op.head_size, first = head * size;
  const float* x = as_floats(row_of(op.x, op.storage, image, token) + first, size, scratch);
  const float origin = x[0], share = 1 / float(size);
  const float mean = op.rms ? 0 : origin + share * sum_row(x, size, [=](auto v) { return v - origin; });
  const float variance = share * sum_row(x, size, [=](auto v) { return (v - mean) * (v - mean); });
  const float inverse = 1 / __builtin_sqrtf(variance + op.eps);

  const Stored scale = row_of(op.scale, op.storage, image, token), shift = row_of(op.shift, op.storage, image, token);
  const Stored out = Stored{op.out, op.storage} + ((image * op.tokens + token) * op.heads * size + first);
  for (Index at = 0; at < size; at += kLanes) {
    const Index left = size - at;
    const Vec normed = (load(x + at, left) - mean) * inverse;
    const Vec gain = op.gain ? load(op.gain + at, left) : splat(1), bias = op.bias ? load(op.bias + at, left) : Vec{};
    store(out, at, modulate(normed * gain + bias, scale, shift, first + at, left), left);
  }
}

void norm(const Norm& shared, ThreadPool& pool) {
  parallel_rows(pool, shared.images * shared.tokens, shared.heads * shared.head_size, [&](Range rows, float* scratch) {
    const Norm op = shared;  // a copy that stores cannot alias
    for (Index row = rows.begin; row < rows.end(); ++row) {
      for (Index head = 0; head < op.heads; ++head) norm_head(op, row / op.tokens, row % op.tokens, head, scratch);
    }
  });
}

}  // namespace
}  // namespace impasto
