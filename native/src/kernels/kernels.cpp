// All the kernels, compiled once per instruction set with IMPASTO_KERNEL_SET naming the result.
//
// The linker keeps one copy of each inline function, and might keep the one built for a CPU we are not running on. So
// everything here is in an unnamed namespace and no function of the C++ library is used: this file exports one table.
// With 16-bit words (see words.h) that table has only the products.
#include "patch_conv.h"

#ifndef IMPASTO_F16_WORDS
#include "attention.h"
#endif
#ifndef IMPASTO_PAIRED
#include "norm.h"
#include "pointwise.h"
#include "rope.h"
#include "strassen.h"
#include "winograd.h"
#endif

namespace impasto {

#ifdef IMPASTO_F16_WORDS
// Scores summed in float16 would be too coarse for a sharp softmax, and could overflow.
constexpr std::nullptr_t attention = nullptr;
#endif

constexpr Products kProducts{linear, patch_conv<DirectRows>, patch_conv<Im2colRows>, attention};

#ifdef IMPASTO_PAIRED
extern const Products IMPASTO_KERNEL_SET;
const Products IMPASTO_KERNEL_SET = kProducts;
#else
extern const KernelSet IMPASTO_KERNEL_SET;
const KernelSet IMPASTO_KERNEL_SET{kPanel, kProducts, strassen, winograd, pointwise, group_stats, norm, rope, quantise};
#endif

}  // namespace impasto
