#pragma once

#include <vector>

#include "kernel_set.h"

namespace impasto {

struct Isa {
  const char* name;
  const KernelSet* kernels;
  // Where there are some, products of operands rounded to this type, which take over for activations stored in it.
  const Products *f16, *bf16;
  const Products* int8;  // null where bytes cannot be multiplied
  bool supported;        // by this CPU and operating system
  bool proven;           // has passed the native tests, on a CPU or an emulator; only then is it chosen by default
};

// The instruction sets in this build, the slowest first. The first is always supported.
std::vector<Isa> instruction_sets();

}  // namespace impasto
