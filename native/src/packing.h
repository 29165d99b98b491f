// The one layout of weights, which every kernel of an op reads:
//
//     [panel of outputs][chunk of inputs][tap][input within the chunk][output within the panel]
//
// Elements keep their stored type, and both axes are padded with zeros. A matrix has one tap and a filter bank nine,
// so to a plain product a filter bank is just a deeper matrix.
//
// Quantised weights keep GGUF's blocks, each of two chunks of inputs, with those of a panel's outputs interleaved:
//
//     [panel of outputs][block of inputs][tap][scale, minimum or byte of the block][output within the panel]
#pragma once

#include "kernel_set.h"

namespace impasto {

struct WeightLayout {
  Index outputs, inputs, taps;
  Index panel_width;
  Storage storage;
  bool gated;     // for geglu: each panel holds half a panel of values, then their gates
  Blocks blocks;  // if there are any, `inputs` is a multiple of kBlockInputs
};

Index packed_bytes(const WeightLayout& layout);

// Packs outputs `first` to `first + count` from `rows`, which is [count][inputs][taps], or [count][taps][blocks of
// inputs]. The padding is not written: `packed` starts out zeroed.
void pack_rows(const WeightLayout& layout, const void* rows, Index first, Index count, void* packed, ThreadPool& pool);

}  // namespace impasto
