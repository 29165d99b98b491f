// The one layout of weights, which every kernel of an op reads:
//
//     [panel of outputs][chunk of inputs][tap][input within the chunk][output within the panel]
//
// Elements keep their stored type, and both axes are padded with zeros. A matrix has one tap and a filter bank nine,
// so to a plain product a filter bank is just a deeper matrix.
//
// Quantised weights keep their blocks, each of two or sixteen chunks, with those of a panel's outputs interleaved:
//
//     [panel of outputs][block of inputs][tap][float16 or byte of the block][output within the panel]
//
// Where each output has a scale of its own, a panel starts with those.
#pragma once

#include "kernel_set.h"

namespace impasto {

struct WeightLayout {
  Index outputs, inputs, taps;
  Index panel_width;
  Storage storage;
  bool gated;     // for geglu: each panel holds half a panel of values, then their gates
  Blocks blocks;  // if there are any, `inputs` is a multiple of a block's
};

Index packed_bytes(const WeightLayout& layout);

// Packs outputs `first` to `first + count` from `rows`, which is [count][inputs][taps], or [count][taps][blocks of
// inputs], each behind its output's scale if there is one. The padding is not written: `packed` starts out zeroed.
void pack_rows(const WeightLayout& layout, const void* rows, Index first, Index count, void* packed, ThreadPool& pool);

}  // namespace impasto
