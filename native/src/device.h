// The library's front door: an instruction set and its threads.
#pragma once

#include <variant>

#include "isa.h"
#include "thread_pool.h"

namespace impasto {

using Op = std::variant<Linear, Conv, Pointwise, GroupStats, Norm, Rope, Attention, Quantise, Hadamard, Emphasis>;

class Device {
 public:
  Device(const Isa& isa, Index threads) : isa_(isa), pool_(threads) {}

  ThreadPool& pool() { return pool_; }
  Index panel_width() const { return isa_.kernels->panel_width; }

  // Allocates nothing. The result does not depend on the count of threads.
  void run(const Op& op) {
    std::visit([this](const auto& each) { dispatch(each); }, op);
  }

  // The 16-bit or 8-bit products that will run this op, or null if its arithmetic is float32.
  const Products* narrow_products(const Linear& op) const {
    if (op.kernel == LinearKernel::int8) return isa_.int8;
    return op.kernel == LinearKernel::strassen ? nullptr : products_for(op.input.storage);
  }
  const Products* narrow_products(const Conv& op) const {
    if (op.kernel == ConvKernel::int8) return isa_.int8;
    return op.kernel == ConvKernel::direct || op.kernel == ConvKernel::im2col ? products_for(op.input.storage)
                                                                              : nullptr;
  }
  const Products* narrow_products(const Attention& op) const {
    const Products* narrow = products_for(op.storage);
    return narrow && narrow->attention ? narrow : nullptr;
  }
  template <class Other>
  const Products* narrow_products(const Other&) const {
    return nullptr;
  }

 private:
  const Products* products_for(Storage activations) const {
    return activations == Storage::f16 ? isa_.f16 : activations == Storage::bf16 ? isa_.bf16 : nullptr;
  }

  template <class Kind>
  const Products& products(const Kind& op) const {
    return narrow_products(op) ? *narrow_products(op) : isa_.kernels->products;
  }

  void dispatch(const Linear& op) {
    (op.kernel == LinearKernel::strassen ? isa_.kernels->strassen : products(op).linear)(op, pool_);
  }
  void dispatch(const Conv& op) {
    if (op.kernel == ConvKernel::direct) return products(op).direct(op, pool_);
    if (op.kernel == ConvKernel::im2col || op.kernel == ConvKernel::int8) return products(op).im2col(op, pool_);
    isa_.kernels->winograd(op, pool_);
  }
  void dispatch(const Pointwise& op) { isa_.kernels->pointwise(op, pool_); }
  void dispatch(const GroupStats& op) { isa_.kernels->group_stats(op, pool_); }
  void dispatch(const Norm& op) { isa_.kernels->norm(op, pool_); }
  void dispatch(const Rope& op) { isa_.kernels->rope(op, pool_); }
  void dispatch(const Hadamard& op) { isa_.kernels->hadamard(op, pool_); }
  void dispatch(const Emphasis& op) { isa_.kernels->emphasis(op, pool_); }
  void dispatch(const Quantise& op) { isa_.kernels->quantise(op, pool_); }
  void dispatch(const Attention& op) { products(op).attention(op, pool_); }

  const Isa isa_;
  ThreadPool pool_;
};

}  // namespace impasto
