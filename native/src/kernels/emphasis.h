// Each pixel times its level: where the sum of its channels lies between the least and the greatest in its image.
#pragma once

#include "blocking.h"
#include "stored.h"

namespace impasto {
namespace {

IMPASTO_INLINE float channel_sum(Stored pixel, Index channels) {
  Vec sums{};
  for (Index at = 0; at < channels; at += kLanes) sums += load(pixel, at, channels - at);
  return sum_lanes(sums);
}

// It serves only a UNet's smallest levels, so an image is one task.
void emphasis(const Emphasis& shared, ThreadPool& pool) {
  parallel_for(pool, shared.images, [&](Index image, float*) {
    const Emphasis op = shared;  // a copy that stores cannot alias
    const Index size = op.pixels * op.channels;
    const Stored x = Stored{op.x, op.storage} + image * size, out = Stored{op.out, op.storage} + image * size;
    float least = channel_sum(x, op.channels), greatest = least;
    for (Index first = op.channels; first < size; first += op.channels) {
      const float sum = channel_sum(x + first, op.channels);
      least = sum < least ? sum : least;
      greatest = sum > greatest ? sum : greatest;
    }
    for (Index first = 0; first < size; first += op.channels) {
      const float level = greatest > least ? (channel_sum(x + first, op.channels) - least) / (greatest - least) : 0.0f;
      for (Index at = 0; at < op.channels; at += kLanes) {
        store(out + first, at, load(x + first, at, op.channels - at) * level, op.channels - at);
      }
    }
  });
}

}  // namespace
}  // namespace impasto
