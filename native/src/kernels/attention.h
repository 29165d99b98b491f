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
  static constexpr Index kKeyBlock = kGrain == 1 ? 96 : 192;  // whole tiles and chunks, whose scores stay in L1

  static constexpr Index kValueTileFloats = staggered(TransposedTile::kStep * kKeyBlock / kPerWord + kLanes);

  // Queries and their sums share half of the scratch; keys and values have the rest.
  static Index max_panels(const Attention& op) {
    return min(1024 / kPanel, kScratchFloats / 2 / ((2 * round_up(op.head_size, kChunk) + 2) * kPanel));
  }
  static_assert(kKeyBlock * (kMaxHeadSize / kPerWord + 2 * kPanel) +
                    divide_up(kMaxHeadSize, kTileRows) * kValueTileFloats <=
                kScratchFloats / 2);

  AttentionTask(const Attention& op, Index image, Index head, Range panels, float* scratch)
      : op_(op),
        size_(op.head_size),
        padded_size_(round_up(size_, kChunk)),
        depth_(round_up(divide_up(size_, kPerWord), kGrain)),
        image_(image),
        channel_(head * size_),
        key_channel_(head * op.key_heads / op.heads * size_),
        scale_(kLog2E / op.divisor),
        queries_{panels.begin * kPanel, min(panels.size * kPanel, op.queries - panels.begin * kPanel)},
        value_tiles_(TileSplit::at_most(round_up(size_, kGrain), kTileRows)),
        scores_(scratch),
        shares_(scores_ + kKeyBlock * kPanel),
        keys_(shares_ + kKeyBlock * kPanel),
        values_(keys_ + kKeyBlock * round_up(depth_, kChunk)),
        panels_(values_ + value_tiles_.parts * kValueTileFloats) {}

  void run() {
    [[maybe_unused]] const TileRegisters held;
    const Index panels = divide_up(queries_.size, kPanel);
    const Index visible = op_.causal ? min(op_.keys, queries_.end()) : op_.keys;
    for (Index first = 0; first < visible; first += kKeyBlock) {
      const Range keys{first, min(kKeyBlock, op_.keys - first)};
      const TileSplit key_tiles = TileSplit::at_most(round_up(keys.size, kGrain), kTileRows);
      const bool last = keys.end() >= visible;
      read_keys(keys, key_tiles);
      read_values(keys);
      for (Index index = 0; index < panels; ++index) {
        // Where one block of keys is all there is, each panel is done with before the next, which takes its place.
        const Panel each = panel(index, first == 0 && last ? 0 : index);
        if (first == 0) start(each);
        if (!op_.causal || each.queries.end() > keys.begin) {
          prefetch_keys({keys.end() + index * kKeyBlock / panels, divide_up(kKeyBlock, panels)});
          score(each, key_tiles, first == 0, last);
          if (op_.bias.data) add_bias(each, keys);
          if (op_.causal) mask(each, keys);
          if (first == 0 || !soften_under_old_peak(each, keys)) soften(each, keys);
          gather(each, keys);
        }
        if (last) finish(each);
      }
    }
  }

 private:
  static constexpr Index kBatchRows = 4;
  static constexpr float kLargestMass = 0x1p30f;

  // Queries are scaled beforehand, unless that would round them again.
  float query_scale() const { return kPerWord == 1 ? scale_ : 1; }
  template <class V>
  IMPASTO_INLINE V exponent_of(const V& above_peak) const {
    return kPerWord == 1 ? above_peak : above_peak * scale_;
  }

  // The state of kPanel queries; every array is [...][kPanel].
  struct Panel {
    Range queries;
    float *q, *sums;     // [padded head size]
    float *peak, *mass;  // the largest score when it was last looked for, and the sum of 2^(score - peak)
  };

  Panel panel(Index index, Index slot) const {
    float *q = panels_ + slot * (2 * padded_size_ + 2) * kPanel, *peak = q + 2 * padded_size_ * kPanel;
    const Range queries{queries_.begin + index * kPanel, min(kPanel, queries_.size - index * kPanel)};
    return {queries, q, q + padded_size_ * kPanel, peak, peak + kPanel};
  }

  // Where a token's head starts.
  Index query_at(Index index) const { return (image_ * op_.queries + index) * op_.q_stride + channel_; }
  Index key_at(Index index) const { return (image_ * op_.keys + index) * op_.k_stride + key_channel_; }
  Index value_at(Index index) const { return (image_ * op_.keys + index) * op_.v_stride + key_channel_; }
  Index out_at(Index index) const { return (image_ * op_.queries + index) * op_.heads * size_ + channel_; }

  // A vector of a head's words, from the i-th. Pairs are neighbouring channels, so they are words as they are stored.
  IMPASTO_INLINE Vec head_words(Stored array, Index head, Index i, float scale = 1) const {
    if constexpr (kPerWord == 1) return load(array, head + i, size_ - i) * scale;
    const std::uint16_t* const pairs = static_cast<const std::uint16_t*>(array.data) + head + 2 * i;
    if (size_ - 2 * i < 2 * kLanes) return load_bytes(pairs, 2 * (size_ - 2 * i));
    Vec words;
    __builtin_memcpy(&words, pairs, sizeof words);
    return words;
  }

  static Index key_depth(Index keys) { return round_up(divide_up(keys, kPerWord), kGrain); }

  // Lanes past the last query repeat it.
  IMPASTO_NOINLINE void start(const Panel& panel) const {
    const Stored q{op_.q, op_.storage};
    const float scale = query_scale();
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      for (Index i = 0; i < depth_; i += kLanes) {
        Vec block[kLanes];
        IMPASTO_UNROLL
        for (Index row = 0; row < kLanes; ++row) {
          block[row] = head_words(q, query_at(panel.queries.begin + min(lane + row, panel.queries.size - 1)), i, scale);
        }
        transpose(block);
        IMPASTO_UNROLL
        for (Index row = 0; row < kLanes; ++row) store(panel.q + (i + row) * kPanel + lane, block[row]);
      }
      store(panel.peak + lane, splat(-__FLT_MAX__));
      store(panel.mass + lane, Vec{});
    }
  }

  IMPASTO_INLINE void prefetch_head(const void* array, Index at) const {
    prefetch({array, op_.storage}, at, size_);
    prefetch({array, op_.storage}, at + size_ - 1, 1);
  }

  void prefetch_keys(Range keys) const {
    for (Index index = keys.begin; index < min(keys.end(), op_.keys); ++index) {
      prefetch_head(op_.k, key_at(index));
      prefetch_head(op_.v, value_at(index));
    }
  }

  float* key_tile(Index index) const { return keys_ + index * kTileRows * round_up(depth_, kChunk); }

  IMPASTO_NOINLINE void read_keys(Range keys, const TileSplit& tiles) const {
    const Stored k{op_.k, op_.storage};
    for (Index index = 0; index < tiles.parts; ++index) {
      for (Index row = 0; row < min(tiles[index].size, keys.size - tiles[index].begin); ++row) {
        const Index head = key_at(keys.begin + tiles[index].begin + row);
        float* packed = key_tile(index) + row * kChunk;
        for (Index i = 0; i < depth_; i += kLanes) {
          store(packed + i / kChunk * PackedTile::kChunkFloats + i % kChunk, head_words(k, head, i));
        }
      }
    }
  }

  // Neighbouring keys share the words, and keys past the last are zero. Lanes past the head are never used, and
  // reading on into the next head is faster than stopping.
  IMPASTO_INLINE Vec value_words(Range keys, Index word, Index channel) const {
    return words_of([&](Index n) {
      const Index key = word * kPerWord + n, left = op_.key_heads * size_ - key_channel_ - channel;
      return key < keys.size ? load({op_.v, op_.storage}, value_at(keys.begin + key) + channel, left) : Vec{};
    });
  }

#ifndef IMPASTO_AMX
  TransposedTile value_tile(Index index) const { return {values_ + index * kValueTileFloats}; }

  // Whole vectors are stored, and the next key overwrites the excess.
  IMPASTO_NOINLINE void read_values(Range keys) const {
    constexpr Index kRead = round_up(kTileRows, kLanes);
    const Stored v = Stored{op_.v, op_.storage} + value_at(keys.begin);
    const Index stride = op_.v_stride, room = op_.key_heads * size_ - key_channel_;
    const TileSplit tiles = value_tiles_;
    for (Index word = 0; word < key_depth(keys.size); ++word) {
      const bool whole = (word + 1) * kPerWord <= keys.size;
      float* to = values_ + word * TransposedTile::kStep;
      for (Index index = 0; index < tiles.parts; ++index, to += kValueTileFloats) {
        const Index first = tiles[index].begin, at = word * kPerWord * stride + first;
        const bool plain = whole && first + kRead <= room;
        for (Index i = 0; i < kRead; i += kLanes) {
          store(to + i, plain ? load_words(v, at + i, stride) : value_words(keys, word, first + i));
        }
      }
    }
  }
#else
  // AMX cannot read a tile by columns.
  CachedTile value_tile(Index index) const { return {{values_ + index * kValueTileFloats}}; }

  IMPASTO_NOINLINE void read_values(Range keys) const {
    for (Index index = 0; index < value_tiles_.parts; ++index) {
      const Range tile = value_tiles_[index];
      for (Index first = 0; first < tile.size; first += kLanes) {
        for (Index word = 0; word < key_depth(keys.size); word += kChunk) {
          Vec block[kLanes];
          for (Index row = 0; row < kLanes; ++row) block[row] = value_words(keys, word + row, tile.begin + first);
          transpose(block);
          float* const to = values_ + index * kValueTileFloats + word * kTileRows + first * kChunk;
          for (Index row = 0; row < kLanes; ++row) store(to + row * kChunk, block[row]);
        }
      }
    }
  }
#endif

  // A whole block of keys. Heads are so shallow that a call for each tile would show.
  IMPASTO_NOINLINE void score_block(const float* q) const {
    const Index depth = depth_, step = key_tile(1) - keys_;
    CachedTile keys{{keys_}};
    for (float *c = scores_, *const end = c + kKeyBlock * kPanel; c != end;
         c += kTileRows * kPanel, keys.data += step) {
      multiply_tile<kTileRows>(keys, q, depth, c, false);
    }
  }

  // Between tiles, asks for the next panel's queries and for the lines that this one's results will go to.
  void score(const Panel& panel, const TileSplit& tiles, bool starting, bool finishing) const {
    if (!starting && !finishing) return score_block(panel.q);
    const Index per_tile = divide_up(kPanel, tiles.parts);
    for (Index index = 0, lane = 0; index < tiles.parts; ++index) {
      for (; (starting || finishing) && lane < min(kPanel, (index + 1) * per_tile); ++lane) {
        if (starting) prefetch_head(op_.q, query_at(panel.queries.end() + lane));
        if (finishing) prefetch_head(op_.out, out_at(panel.queries.begin + lane));
      }
      multiply(tiles[index].size, CachedTile{{key_tile(index)}}, panel.q, depth_, scores_ + tiles[index].begin * kPanel,
               false);
    }
  }

  // Lanes past the last query repeat it, as they do in `start`.
  IMPASTO_NOINLINE void add_bias(const Panel& panel, Range keys) const {
    const ScoreBias& bias = op_.bias;
    const float* const head =
        bias.data + image_ / bias.images_per_table * bias.table_stride + channel_ / size_ * bias.head_stride;
    const float unit = query_scale() * op_.divisor;
    for (Index lane = 0; lane < kPanel; ++lane) {
      const float* const row = head + (panel.queries.begin + min(lane, panel.queries.size - 1)) * bias.query_stride;
      for (Index key = 0; key < keys.size; ++key) scores_[key * kPanel + lane] += row[keys.begin + key] * unit;
    }
  }

  void mask(const Panel& panel, Range keys) const {
    for (Index row = 0; row < keys.size; ++row) {
      const Index earlier = min(kPanel, keys.begin + row - panel.queries.begin);
      for (Index lane = 0; lane < earlier; ++lane) scores_[row * kPanel + lane] = -__builtin_inff();
    }
  }

  // Turns one vector of queries' scores into words of shares, and returns their sum. `Capped` allows for scores so far
  // above the peak that exp2 would wrap around.
  template <bool Capped>
  IMPASTO_INLINE Vec write_shares(Index lane, Index rows, Vec peak) const {
    const float* const scores = scores_ + lane;
    float* const words = shares_ + lane;
    Vec mass{};
    for (Index row = 0; row < rows; row += kBatchRows) {
      const auto exponents = exponent_of(Batch<kBatchRows>::from(scores + row * kPanel, kPanel) - peak);
      const auto shares = exp2<kPerWord == 2>(map([](Vec a) { return Capped ? min(a, splat(64)) : a; }, exponents));
      IMPASTO_UNROLL
      for (Index i = 0; i < kBatchRows; i += kPerWord) {
        store(words + (row + i) / kPerWord * kPanel, words_of([&](Index n) { return shares.members[i + n]; }));
      }
      mass += shares.reduce([](Vec a, Vec b) { return a + b; });
    }
    return mass;
  }

  // The peak only has to keep the shares within range, so an old one mostly serves, and nothing needs rescaling.
  // Returns false, with the panel unchanged, where it does not.
  IMPASTO_NOINLINE bool soften_under_old_peak(const Panel& panel, Range keys) const {
    if (keys.size < kKeyBlock) return false;
    Vec masses[kPanelVectors], total{};
    for (Index v = 0; v < kPanelVectors; ++v) {
      masses[v] = write_shares<true>(v * kLanes, kKeyBlock, load(panel.peak + v * kLanes));
      total += masses[v];
    }
    if (!(sum_lanes(total) < kLargestMass)) return false;
    for (Index v = 0; v < kPanelVectors; ++v) store(panel.mass + v * kLanes, load(panel.mass + v * kLanes) + masses[v]);
    return true;
  }

  // Finds the new peak, writes the shares, and rescales what was summed under a lower peak.
  IMPASTO_NOINLINE void soften(const Panel& panel, Range keys) const {
    using Rows = Batch<kBatchRows>;
    const auto larger = [](Vec a, Vec b) { return max(a, b); };
    const Index rows = round_up(key_depth(keys.size) * kPerWord, kBatchRows);
    for (Index at = keys.size * kPanel; at < rows * kPanel; at += kLanes) store(scores_ + at, splat(-__builtin_inff()));
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      float *const scores = scores_ + lane, *const sums = panel.sums + lane;
      Rows peaks = Rows::from(panel.peak + lane, 0);
      for (Index row = 0; row < rows; row += kBatchRows) {
        peaks = map(larger, peaks, Rows::from(scores + row * kPanel, kPanel));
      }
      const Vec peak = peaks.reduce(larger), fade = exp2(exponent_of(load(panel.peak + lane) - peak));
      const Vec mass = load(panel.mass + lane) * fade + write_shares<false>(lane, rows, peak);
      store(panel.peak + lane, peak);
      store(panel.mass + lane, mass);
      if (keys.begin == 0) continue;
#pragma GCC unroll 4
      for (Index i = 0; i < size_; ++i) store(sums + i * kPanel, load(sums + i * kPanel) * fade);
    }
  }

  void gather(const Panel& panel, Range keys) const {
    for (Index index = 0; index < value_tiles_.parts; ++index) {
      const Range tile = value_tiles_[index];
      multiply(tile.size, value_tile(index), shares_, key_depth(keys.size), panel.sums + tile.begin * kPanel,
               keys.begin > 0);
    }
  }

  IMPASTO_NOINLINE void finish(const Panel& panel) const {
    const Stored out{op_.out, op_.storage};
    for (Index lane = 0; lane < panel.queries.size; lane += kLanes) {
      const Vec scale = 1 / load(panel.mass + lane);
      for (Index i = 0; i < size_; i += kLanes) {
        Vec block[kLanes];
        IMPASTO_UNROLL
        for (Index row = 0; row < kLanes; ++row) block[row] = load(panel.sums + (i + row) * kPanel + lane) * scale;
        transpose(block);
        IMPASTO_UNROLL
        for (Index row = 0; row < kLanes; ++row) {
          if (lane + row < panel.queries.size)
            store(out, out_at(panel.queries.begin + lane + row) + i, block[row], size_ - i);
        }
      }
    }
  }

  const Attention& op_;
  const Index size_, padded_size_, depth_, image_, channel_, key_channel_;  // `depth_` counts the words of a head
  const float scale_;
  const Range queries_;
  const TileSplit value_tiles_;
  float *const scores_, *const shares_, *const keys_, *const values_, *const panels_;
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
