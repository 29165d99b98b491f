// Cutting work into blocks, and handing the blocks to threads.
#pragma once

#include "simd.h"

namespace impasto {
namespace {

constexpr Index kScratchFloats = kScratchBytes / Index{sizeof(float)};

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// Blocks that are read side by side start an odd number of lines apart, so that they fall in different cache sets.
constexpr Index staggered(Index floats) { return (divide_up(floats, kChunk) | 1) * kChunk; }

struct Range {
  Index begin, size;
  Index end() const { return begin + size; }
};

// Parts whose sizes differ by one grain at most: 32 rows as 6+6+5+5+5+5 keep the FMA units busy, and a last tile of 2
// does not. The last part may end within a grain.
template <Index Grain>
struct GrainedSplit {
  GrainedSplit(Index size, Index count)
      : total(size), parts(count), base(divide_up(size, Grain) / count), larger(divide_up(size, Grain) % count) {}
  static GrainedSplit at_most(Index total, Index size) { return {total, divide_up(total, size)}; }

  Range operator[](Index part) const {
    const Index begin = (part * base + min(part, larger)) * Grain, size = (base + (part < larger)) * Grain;
    return {begin, Grain == 1 ? size : min(size, total - begin)};
  }

  Index total, parts, base, larger;
};
using Split = GrainedSplit<1>;
using TileSplit = GrainedSplit<kGrain>;

// Calls function(task, scratch) for every task, on the pool's threads.
template <class Function>
void parallel_for(ThreadPool& pool, Index count, const Function& function) {
  const auto call = [](const void* context, Index task, float* scratch) {
    (*static_cast<const Function*>(context))(task, scratch);
  };
  run_tasks(pool, count, call, &function);
}

// Calls function(rows, columns, scratch) for blocks that cover the work.
template <class Function>
void parallel_blocks(ThreadPool& pool, const Work& work, const Function& function) {
  const Partition cut = partition(work, thread_count(pool));
  const Split rows(work.rows, cut.row_blocks), columns(work.columns, cut.column_blocks);
  const Index whole = rows.parts * columns.parts - cut.halved;
  parallel_for(pool, whole + 2 * cut.halved, [&](Index task, float* scratch) {
    const Index block = task < whole ? task : whole + (task - whole) / 2;
    const Range all = columns[block % columns.parts];
    const Range part = task < whole ? Range{0, all.size} : Split(all.size, 2)[(task - whole) % 2];
    function(rows[block / columns.parts], Range{all.begin + part.begin, part.size}, scratch);
  });
}

// Calls function(rows, scratch) for runs of rows, for ops that are bound by memory.
template <class Function>
void parallel_rows(ThreadPool& pool, Index rows, Index row_floats, const Function& function) {
  constexpr Index kTaskFloats = 1 << 15;  // some ten microseconds
  const Split runs = Split::at_most(rows, divide_up(kTaskFloats, row_floats));
  parallel_for(pool, runs.parts, [&](Index task, float* scratch) { function(runs[task], scratch); });
}

// Fetches a block of memory a little at a time, between the tiles that are computed before it is needed.
class Lookahead {
 public:
  Lookahead(const void* start, Index bytes, Index steps)
      : start_(start), bytes_(bytes), step_(round_up(divide_up(bytes, steps), kLineBytes)) {}

  IMPASTO_INLINE void step() {
    for (const Index end = min(done_ + step_, bytes_); done_ < end; done_ += kLineBytes) prefetch(start_, done_);
  }

 private:
  const void* start_;
  Index bytes_, step_, done_ = 0;
};

}  // namespace
}  // namespace impasto
