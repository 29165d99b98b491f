#include <algorithm>
#include <limits>

#include "kernel_set.h"

namespace impasto {
namespace {

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// Cores differ in speed and get interrupted, so the last to finish is taken to lag by this part of a task. That buys
// smaller tasks wherever they cost little.
constexpr double kLag = 0.25;

}  // namespace

Partition partition(const Work& work, Index threads) {
  const Partition fewest{divide_up(work.rows, work.max_rows), divide_up(work.columns, work.max_columns)};
  if (threads == 1) return fewest;

  Partition best = fewest;
  double best_time = std::numeric_limits<double>::infinity();
  const Index enough_tasks = fewest.row_blocks * fewest.column_blocks + 16 * threads;
  for (Index down = fewest.row_blocks; down <= work.rows && down * fewest.column_blocks <= enough_tasks; ++down) {
    for (Index across = fewest.column_blocks; across <= std::min(work.columns, enough_tasks / down); ++across) {
      const double rows = double(work.rows) / double(down), columns = double(work.columns) / double(across);
      const double task = rows * columns + rows * work.row_cost + columns * work.column_cost;
      // Halving the last round's tasks halves the lag, but their rows are prepared twice.
      const double saved =
          columns < 2 ? 0
                      : std::max(0.0, kLag * (rows * columns + columns * work.column_cost) / 2 - rows * work.row_cost);
      const double time = task * (double(divide_up(down * across, threads)) + kLag) - saved;
      if (time < best_time) {
        best_time = time;
        best = {down, across, saved > 0 ? std::min(threads, down * across) : 0};
      }
    }
  }
  return best;
}

}  // namespace impasto
