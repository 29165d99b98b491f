#include "isa.h"

#ifdef IMPASTO_HAS_AVX2
#include <cpuid.h>
#endif

namespace impasto {

extern const KernelSet portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

namespace {

#ifdef IMPASTO_HAS_AVX2

struct X86 {
  bool avx2 = false, avx512 = false;
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

// __builtin_cpu_supports would need a run-time library that clang-cl does not link.
X86 probe_x86() {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  unsigned saved_registers;
  __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) || !has_all(saved_registers, kYmm)) return {};
  return {true, has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) && has_all(saved_registers, kZmm)};
}

#endif

}  // namespace

std::vector<Isa> instruction_sets() {
  // docs/cpu.md says where each has run.
  return {
      {"portable", &portable_kernels, /*supported=*/true, /*proven=*/true},
#ifdef IMPASTO_HAS_AVX2
      {"avx2", &avx2_kernels, probe_x86().avx2, /*proven=*/true},
      {"avx512", &avx512_kernels, probe_x86().avx512, /*proven=*/false},
#endif
#ifdef IMPASTO_HAS_NEON
      {"neon", &neon_kernels, /*supported=*/true, /*proven=*/true},
#endif
  };
}

}  // namespace impasto
