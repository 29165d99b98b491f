// All the kernels, compiled once per instruction set with IMPASTO_KERNEL_SET naming the result.
//
// The linker keeps one copy of each inline function, and might keep the one built for a CPU we are not running on. So
// everything here is in an unnamed namespace and no function of the C++ library is used: this file exports one table.
// With 16-bit words (see words.h) or bytes (see bytes.h), that table has only the products.
#include "patch_conv.h"

#if !defined(IMPASTO_F16_WORDS) && !defined(IMPASTO_BYTES)
#include "attention.h"
#endif
#if !defined(IMPASTO_PAIRED) && !defined(IMPASTO_BYTES)
#define IMPASTO_WHOLE_SET
#include "emphasis.h"
#include "hadamard.h"
#include "norm.h"
#include "pointwise.h"
#include "quantise.h"
#include "rope.h"
#include "strassen.h"
#include "winograd.h"
#endif

namespace impasto {

#if defined(IMPASTO_BYTES)
constexpr Products kProducts{linear, nullptr, patch_conv<Im2colRows>, nullptr};
#elif defined(IMPASTO_F16_WORDS)
// Attention's scores summed in float16 would be too coarse for a sharp softmax, and could overflow.
constexpr Products kProducts{linear, patch_conv<DirectRows>, patch_conv<Im2colRows>, nullptr};
#else
constexpr Products kProducts{linear, patch_conv<DirectRows>, patch_conv<Im2colRows>, attention};
#endif

#ifdef IMPASTO_WHOLE_SET
extern const KernelSet IMPASTO_KERNEL_SET;
const KernelSet IMPASTO_KERNEL_SET{kPanel, kProducts, strassen, winograd, pointwise, group_stats,
                                   norm,   rope,      hadamard, quantise, emphasis};
#else
extern const Products IMPASTO_KERNEL_SET;
const Products IMPASTO_KERNEL_SET = kProducts;
#endif

}  // namespace impasto
