#include "packing.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace impasto {
namespace {

struct Job {
  WeightLayout layout;
  const void* rows;
  Index first, count;
  void* packed;
};

Index halves(const WeightLayout& layout) { return layout.gated ? 2 : 1; }
Index panels(const WeightLayout& layout) { return (layout.outputs + layout.panel_width - 1) / layout.panel_width; }
Index panel_size(const WeightLayout& layout) {
  return (layout.inputs + kChunk - 1) / kChunk * kChunk * layout.taps * layout.panel_width;
}

// Which of the job's rows go to one half of a panel. Lanes and rows count from `first` and `first_row`.
struct Lanes {
  Lanes(const Job& job, Index panel, Index half) {
    const Index lanes = job.layout.panel_width / halves(job.layout), outputs = job.layout.outputs / halves(job.layout);
    first = half * lanes;
    first_row = half * outputs + panel * lanes - job.first;
    begin = std::max<Index>(0, -first_row);
    end = std::min({lanes, outputs - panel * lanes, job.count - first_row});
  }

  Index first, first_row, begin, end;
};

// Exchanges the upper `Bits` of each pair in `a` with the lower in `b`.
template <int Bits>
void exchange(std::uint64_t& a, std::uint64_t& b) {
  const std::uint64_t difference = (a >> Bits ^ b) & (Bits == 16 ? 0x0000ffff0000ffff : 0xffffffff);
  a ^= difference << Bits;
  b ^= difference;
}

// One chunk of four outputs' 16-bit weights, as 4 x 4 transposes within words. Streamed weights are packed at every
// step, and moving them one by one would take longer than reading them.
template <Index Taps>
void pack_four(const void* rows, Index row_step, void* lanes, Index width) {
#pragma GCC unroll 36
  for (Index at = 0; at < kChunk * Taps; at += 4) {
    std::uint64_t w[4];
    for (Index n = 0; n < 4; ++n) std::memcpy(&w[n], static_cast<const char*>(rows) + 2 * (n * row_step + at), 8);
    exchange<16>(w[0], w[1]), exchange<16>(w[2], w[3]), exchange<32>(w[0], w[2]), exchange<32>(w[1], w[3]);
    for (Index n = 0; n < 4; ++n) {
      std::memcpy(static_cast<char*>(lanes) + 2 * ((at + n) % Taps * kChunk + (at + n) / Taps) * width, &w[n], 8);
    }
  }
}

template <class Element, Index Taps>
void pack_panel(const void* context, Index panel, float*) {
  const Job& job = *static_cast<const Job*>(context);
  const Index inputs = job.layout.inputs, width = job.layout.panel_width;
  // A few chunks at a time, so that the lines being filled stay in L1 until every lane has been there.
  constexpr Index kBlock = Taps == 1 ? 8 * kChunk : kChunk;
  for (Index half = 0; half < halves(job.layout); ++half) {
    const auto [first, first_row, begin, end] = Lanes(job, panel, half);
    for (Index input = 0; input < inputs && begin < end; input += kBlock) {
      const Index count = std::min(kBlock, inputs - input);
      for (Index lane = begin; lane < end; ++lane) {
        const Element* from = static_cast<const Element*>(job.rows) + ((first_row + lane) * inputs + input) * Taps;
        Element* to = static_cast<Element*>(job.packed) + panel * panel_size(job.layout) + input * Taps * width;
        if (sizeof(Element) == 2 && lane + 4 <= end && count % kChunk == 0) {
          for (Index i = 0; i < count; i += kChunk) {
            pack_four<Taps>(from + i * Taps, inputs * Taps, to + i * Taps * width + first + lane, width);
          }
          lane += 3;
          continue;
        }
        for (Index i = 0; i < count; ++i) {
          for (Index tap = 0; tap < Taps; ++tap) to[(tap * kChunk + i) * width + first + lane] = *from++;
        }
      }
    }
  }
}

// The bytes of one output's quantised weights.
Index row_size(const WeightLayout& layout) {
  const BlockFormat format = kBlockFormats[int(layout.blocks)];
  return format.row_bytes + layout.inputs / format.inputs * layout.taps * format.bytes;
}

void pack_panel_of_blocks(const void* context, Index panel, float*) {
  const Job& job = *static_cast<const Job*>(context);
  const BlockFormat format = kBlockFormats[int(job.layout.blocks)];
  const Index blocks = job.layout.inputs / format.inputs, taps = job.layout.taps, width = job.layout.panel_width;
  const Index size = row_size(job.layout), halves_end = format.halves_at + 2 * format.halves;
  char* const start = static_cast<char*>(job.packed) + panel * size * width;
  for (Index half = 0; half < halves(job.layout); ++half) {
    const Lanes lanes(job, panel, half);
    const auto row = [&](Index lane) { return static_cast<const char*>(job.rows) + (lanes.first_row + lane) * size; };
    for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
      std::memcpy(start + (lanes.first + lane) * format.row_bytes, row(lane), std::size_t(format.row_bytes));
    }
    for (Index block = 0; block < blocks * taps; ++block) {
      char* const to = start + (format.row_bytes + block * format.bytes) * width;
      for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
        const char* const from = row(lane) + format.row_bytes + (block % taps * blocks + block / taps) * format.bytes;
        const Index own = lanes.first + lane;
        Index at = 0;
        for (; at < format.halves_at; ++at) to[at * width + own] = from[at];
        for (; at < halves_end; at += 2) std::memcpy(to + at * width + 2 * own, from + at, 2);
        for (; at < format.bytes; ++at) to[at * width + own] = from[at];
      }
    }
  }
}

template <class Element>
TaskFunction packer(Index taps) {
  return taps == 1 ? pack_panel<Element, 1> : pack_panel<Element, 9>;
}

}  // namespace

Index packed_bytes(const WeightLayout& layout) {
  if (layout.blocks != Blocks::none) return panels(layout) * layout.panel_width * row_size(layout);
  return panels(layout) * panel_size(layout) * (layout.storage == Storage::f32 ? 4 : 2);
}

void pack_rows(const WeightLayout& layout, const void* rows, Index first, Index count, void* packed, ThreadPool& pool) {
  const Job job{layout, rows, first, count, packed};
  if (layout.blocks != Blocks::none) return run_tasks(pool, panels(layout), pack_panel_of_blocks, &job);
  const bool wide = layout.storage == Storage::f32;
  run_tasks(pool, panels(layout), wide ? packer<float>(layout.taps) : packer<std::uint16_t>(layout.taps), &job);
}

}  // namespace impasto
