#include "packing.h"

#include <algorithm>
#include <cstdint>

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

template <class Element, Index Taps>
void pack_panel(const void* context, Index panel, float*) {
  const Job& job = *static_cast<const Job*>(context);
  const Index inputs = job.layout.inputs, width = job.layout.panel_width;
  const Index lanes = width / halves(job.layout), outputs = job.layout.outputs / halves(job.layout);
  // A few chunks at a time, so that the lines being filled stay in L1 until every lane has been there.
  constexpr Index kBlock = Taps == 1 ? 8 * kChunk : kChunk;
  for (Index half = 0; half < halves(job.layout); ++half) {
    const Index first_row = half * outputs + panel * lanes - job.first;
    const Index begin = std::max<Index>(0, -first_row);
    const Index end = std::min({lanes, outputs - panel * lanes, job.count - first_row});
    for (Index input = 0; input < inputs && begin < end; input += kBlock) {
      const Index count = std::min(kBlock, inputs - input);
      for (Index lane = begin; lane < end; ++lane) {
        const Element* from = static_cast<const Element*>(job.rows) + ((first_row + lane) * inputs + input) * Taps;
        Element* to = static_cast<Element*>(job.packed) + panel * panel_size(job.layout) + input * Taps * width;
        for (Index i = 0; i < count; ++i) {
          for (Index tap = 0; tap < Taps; ++tap) to[(tap * kChunk + i) * width + half * lanes + lane] = *from++;
        }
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
  return panels(layout) * panel_size(layout) * (layout.storage == Storage::f32 ? 4 : 2);
}

void pack_rows(const WeightLayout& layout, const void* rows, Index first, Index count, void* packed, ThreadPool& pool) {
  const Job job{layout, rows, first, count, packed};
  const bool wide = layout.storage == Storage::f32;
  run_tasks(pool, panels(layout), wide ? packer<float>(layout.taps) : packer<std::uint16_t>(layout.taps), &job);
}

}  // namespace impasto
