// Streaming attention (the online softmax of Milakov and Gimelshein, 2018): the score matrix never exists whole.
//
// Everything is transposed so that queries lie along the vector lanes: scores^T = K Q^T and out^T = V^T shares^T. The
// softmax then needs no sum across lanes, and a head size such as 40 counts rows of tiles and is never padded.
#pragma once

#include "fused_io.h"
#include "microkernel.h"

namespace impasto {
namespace {

class AttentionTask {
 public:
  static constexpr Index kKeyBlock = 96;  // whole tiles and whole chunks

  // Queries and their sums share half of the scratch; keys and values have the rest.
  static Index max_panels(const Attention& op) {
    return min(1024 / kPanel, kScratchFloats / 2 / ((2 * op.head_size + 2) * kPanel));
  }
  static_assert(kKeyBlock * (2 * kMaxHeadSize + kPanel) <= kScratchFloats / 2);

  AttentionTask(const Attention& op, Index image, Index head, Range panels, float* scratch)
      : op_(op),
        size_(op.head_size),
        padded_size_(round_up(size_, kChunk)),
        image_(image),
        channel_(head * size_),
        queries_{panels.begin * kPanel, min(panels.size * kPanel, op.queries - panels.begin * kPanel)},
        scores_(scratch),
        keys_(scores_ + kKeyBlock * kPanel),
        values_(keys_ + kKeyBlock * padded_size_),
        panels_(values_ + kKeyBlock * padded_size_) {}

  void run() {
    const Index panels = divide_up(queries_.size, kPanel);
    for (Index index = 0; index < panels; ++index) start(panel(index));
    const Index visible = op_.causal ? min(op_.keys, queries_.end()) : op_.keys;
    for (Index first = 0; first < visible; first += kKeyBlock) {
      const Range keys{first, min(kKeyBlock, op_.keys - first)};
      const Split key_tiles = Split::at_most(keys.size, kTileRows), value_tiles = Split::at_most(size_, kTileRows);
      read_keys(keys, key_tiles);
      for (Index index = 0; index < panels; ++index) {
        const Panel each = panel(index);
        if (op_.causal && each.queries.end() <= keys.begin) continue;
        prefetch_keys({keys.end() + index * kKeyBlock / panels, divide_up(kKeyBlock, panels)});
        score(each, key_tiles);
        if (op_.causal) mask(each, keys);
        soften(each, keys.size);
        gather(each, keys.size, value_tiles);
      }
    }
    for (Index index = 0; index < panels; ++index) finish(panel(index));
  }

 private:
  static constexpr Index kBatchRows = 4;

  // The state of kPanel queries; every array is [...][kPanel].
  struct Panel {
    Range queries;
    float *q, *sums;     // [head size]
    float *peak, *mass;  // the largest score so far, and the sum of 2^(score - peak)
  };

  Panel panel(Index index) const {
    float* q = panels_ + index * (2 * size_ + 2) * kPanel;
    const Range queries{queries_.begin + index * kPanel, min(kPanel, queries_.size - index * kPanel)};
    return {queries, q, q + size_ * kPanel, q + 2 * size_ * kPanel, q + (2 * size_ + 1) * kPanel};
  }

  IMPASTO_NOINLINE void start(const Panel& panel) const {
    const float scale = kLog2E / __builtin_sqrtf(float(size_));
    __builtin_memset(panel.q, 0, sizeof(float) * std::size_t((2 * size_ + 2) * kPanel));
    for (Index lane = 0; lane < panel.queries.size; ++lane) {
      const float* from = op_.q + (image_ * op_.queries + panel.queries.begin + lane) * op_.q_stride + channel_;
      for (Index i = 0; i < size_; i += kChunk) prefetch(from, (kPanel * op_.q_stride + i) * Index{sizeof(float)});
      for (Index i = 0; i < size_; ++i) panel.q[i * kPanel + lane] = from[i] * scale;
    }
    for (Index lane = 0; lane < kPanel; ++lane) panel.peak[lane] = -__FLT_MAX__;
  }

  const float* key(Index index) const { return op_.k + (image_ * op_.keys + index) * op_.k_stride + channel_; }
  const float* value(Index index) const { return op_.v + (image_ * op_.keys + index) * op_.v_stride + channel_; }

  void prefetch_keys(Range keys) const {
    for (Index index = keys.begin; index < min(keys.end(), op_.keys); ++index) {
      for (Index at = 0; at <= size_ * Index{sizeof(float)}; at += kLineBytes) {
        prefetch(key(index), at);
        prefetch(value(index), at);
      }
    }
  }

  IMPASTO_NOINLINE void read_keys(Range keys, const Split& tiles) const {
    for (Index index = 0; index < tiles.parts; ++index) {
      for (Index row = 0; row < tiles[index].size; ++row) {
        const Index at = tiles[index].begin + row;
        const float *k = key(keys.begin + at), *v = value(keys.begin + at);
        float* packed = keys_ + index * kTileRows * padded_size_ + row * kChunk;
        for (Index i = 0; i < size_; i += kLanes) {
          store(packed + i / kChunk * PackedTile::kChunkFloats + i % kChunk, load(k + i, size_ - i));
          store(values_ + at * padded_size_ + i, load(v + i, size_ - i));
        }
      }
    }
  }

  void score(const Panel& panel, const Split& tiles) const {
    for (Index index = 0; index < tiles.parts; ++index) {
      const CachedTile keys{{keys_ + index * kTileRows * padded_size_}};
      multiply(tiles[index].size, keys, panel.q, size_, scores_ + tiles[index].begin * kPanel, false);
    }
  }

  void mask(const Panel& panel, Range keys) const {
    for (Index row = 0; row < keys.size; ++row) {
      const Index earlier = min(kPanel, keys.begin + row - panel.queries.begin);
      for (Index lane = 0; lane < earlier; ++lane) scores_[row * kPanel + lane] = -__builtin_inff();
    }
  }

  // Turns scores into shares, and rescales what was summed under a lower peak.
  IMPASTO_NOINLINE void soften(const Panel& panel, Index keys) const {
    using Rows = Batch<kBatchRows>;
    const auto larger = [](Vec a, Vec b) { return max(a, b); };
    const Index rows = round_up(keys, kBatchRows);
    for (Index at = keys * kPanel; at < rows * kPanel; at += kLanes) store(scores_ + at, splat(-__builtin_inff()));
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      float *const scores = scores_ + lane, *const sums = panel.sums + lane;
      Rows peaks = Rows::from(panel.peak + lane, 0);
      for (Index row = 0; row < rows; row += kBatchRows) {
        peaks = map(larger, peaks, Rows::from(scores + row * kPanel, kPanel));
      }
      const Vec peak = peaks.reduce(larger), fade = exp2(load(panel.peak + lane) - peak);
      Vec mass = load(panel.mass + lane) * fade;
      for (Index row = 0; row < rows; row += kBatchRows) {
        const Rows shares = exp2(Rows::from(scores + row * kPanel, kPanel) - peak);
        shares.to(scores + row * kPanel, kPanel);
        mass += shares.reduce([](Vec a, Vec b) { return a + b; });
      }
      store(panel.peak + lane, peak);
      store(panel.mass + lane, mass);
#pragma GCC unroll 4
      for (Index i = 0; i < size_; ++i) store(sums + i * kPanel, load(sums + i * kPanel) * fade);
    }
  }

  void gather(const Panel& panel, Index keys, const Split& tiles) const {
    for (Index index = 0; index < tiles.parts; ++index) {
      const Range tile = tiles[index];
      multiply(tile.size, TransposedTile{values_ + tile.begin, padded_size_}, scores_, keys,
               panel.sums + tile.begin * kPanel, true);
    }
  }

  IMPASTO_NOINLINE void finish(const Panel& panel) const {
    const Index stride = op_.heads * size_;
    for (Index lane = 0; lane < panel.queries.size; ++lane) {
      float* to = op_.out + (image_ * op_.queries + panel.queries.begin + lane) * stride + channel_;
      const float scale = 1 / panel.mass[lane];
      for (Index i = 0; i < size_; i += kChunk) prefetch(to, (kPanel * stride + i) * Index{sizeof(float)});
      for (Index i = 0; i < size_; ++i) to[i] = panel.sums[i * kPanel + lane] * scale;
    }
  }

  const Attention& op_;
  const Index size_, padded_size_, image_, channel_;
  const Range queries_;
  float *const scores_, *const keys_, *const values_, *const panels_;
};

void attention(const Attention& op, ThreadPool& pool) {
  // Rows are panels of queries and columns are heads. Reading a head's keys costs about what 8 queries do.
  const Work work{
      divide_up(op.queries, kPanel), op.images * op.heads, AttentionTask::max_panels(op), 1, 0, 8.0 / kPanel};
  parallel_blocks(pool, work, [&](Range panels, Range head, float* scratch) {
    AttentionTask(op, head.begin / op.heads, head.begin % op.heads, panels, scratch).run();
  });
}

}  // namespace
}  // namespace impasto
