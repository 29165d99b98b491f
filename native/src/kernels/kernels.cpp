// All the kernels, compiled once per instruction set with IMPASTO_KERNEL_SET naming the result.
//
// The linker keeps one copy of each inline function, and might keep the one built for a CPU we are not running on. So
// everything here is in an unnamed namespace and no function of the C++ library is used: this file exports one table.
#include "attention.h"
#include "copy.h"
#include "gemm.h"
#include "norm.h"
#include "patch_conv.h"
#include "winograd.h"

namespace impasto {
namespace {

void conv(const Conv& op, ThreadPool& pool) {
  switch (op.kernel) {
    case ConvKernel::direct:
      return patch_conv<DirectRows>(op, pool);
    case ConvKernel::im2col:
      return patch_conv<Im2colRows>(op, pool);
    case ConvKernel::winograd2:
      return winograd<Points2>(op, pool);
    case ConvKernel::winograd4:
      return reads_pairs(op) ? winograd<Points4WithOne>(op, pool) : winograd<Points4>(op, pool);
    case ConvKernel::winograd6:
      return winograd<Points6>(op, pool);
  }
}

}  // namespace

extern const KernelSet IMPASTO_KERNEL_SET;
const KernelSet IMPASTO_KERNEL_SET{kPanel, linear, conv, copy, group_stats, layer_norm, attention};

}  // namespace impasto
