// The border between the code that is compiled once and the code that is compiled per instruction set.
#pragma once

#include "ops.h"

namespace impasto {

class ThreadPool;

// Every kernel works within this much private memory per thread, whatever the size of its op.
constexpr Index kScratchBytes = Index{4} << 20;

using TaskFunction = void (*)(const void* context, Index task, float* scratch);

// ThreadPool's members, for code that must not see <atomic> or <thread>.
void run_tasks(ThreadPool& pool, Index count, TaskFunction function, const void* context);
Index thread_count(const ThreadPool& pool);

// A product to be cut into tasks, each a block of rows by a block of columns.
struct Work {
  Index rows, columns;          // in whatever units must stay whole
  Index max_rows, max_columns;  // of one task
  double row_cost;              // of preparing a row for a task, as a multiple of the cost of one row by one column
  double column_cost;           // likewise
};

struct Partition {
  Index row_blocks, column_blocks;
  Index halved = 0;  // this many of the last blocks become two tasks each, so that the threads finish closer together
};

// The cut that finishes soonest. It must not change a kernel's result, since it depends on the count of threads.
Partition partition(const Work& work, Index threads);

// The ops that multiply matrices.
struct Products {
  void (*linear)(const Linear&, ThreadPool&);
  void (*direct)(const Conv&, ThreadPool&);  // 8-bit products leave this null
  void (*im2col)(const Conv&, ThreadPool&);
  void (*attention)(const Attention&, ThreadPool&);  // 16-bit and 8-bit products may leave this null
};

// Every op, in float32 arithmetic.
struct KernelSet {
  Index panel_width;  // output channels per panel of packed weights
  Products products;
  void (*strassen)(const Linear&, ThreadPool&);
  void (*winograd)(const Conv&, ThreadPool&);
  void (*pointwise)(const Pointwise&, ThreadPool&);
  void (*group_stats)(const GroupStats&, ThreadPool&);
  void (*norm)(const Norm&, ThreadPool&);
  void (*rope)(const Rope&, ThreadPool&);
  void (*hadamard)(const Hadamard&, ThreadPool&);
  void (*quantise)(const Quantise&, ThreadPool&);
  void (*emphasis)(const Emphasis&, ThreadPool&);
};

}  // namespace impasto
