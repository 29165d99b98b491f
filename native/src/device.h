// The library's front door: an instruction set and its threads.
#pragma once

#include <variant>

#include "thread_pool.h"

namespace impasto {

using Op = std::variant<Linear, Conv, Copy, GroupStats, LayerNorm, Attention>;

class Device {
 public:
  Device(const KernelSet& kernels, Index threads) : kernels_(kernels), pool_(threads) {}

  ThreadPool& pool() { return pool_; }

  // Allocates nothing. The result does not depend on the count of threads.
  void run(const Op& op) {
    std::visit([this](const auto& each) { dispatch(each); }, op);
  }

 private:
  void dispatch(const Linear& op) { kernels_.linear(op, pool_); }
  void dispatch(const Conv& op) { kernels_.conv(op, pool_); }
  void dispatch(const Copy& op) { kernels_.copy(op, pool_); }
  void dispatch(const GroupStats& op) { kernels_.group_stats(op, pool_); }
  void dispatch(const LayerNorm& op) { kernels_.layer_norm(op, pool_); }
  void dispatch(const Attention& op) { kernels_.attention(op, pool_); }

  const KernelSet& kernels_;
  ThreadPool pool_;
};

}  // namespace impasto
