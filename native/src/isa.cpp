#include "isa.h"

#ifdef IMPASTO_HAS_AVX2
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace impasto {

extern const KernelSet portable_kernels, avx2_kernels, avx512_kernels, neon_kernels, avx512_model_kernels;
extern const Products avx512_bf16_kernels, amx_kernels, neon_fp16_kernels, neon_bf16_kernels;
extern const Products amx_model_kernels, fp16_model_kernels;

namespace {

// Each level includes those before it.
#if defined(IMPASTO_HAS_AVX2)

enum Level { kBaseline, kAvx2, kAvx512, kAvx512Bf16, kAmx };

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

// Linux saves the tile registers only for a process that asks, and may refuse. Other systems have not been tried.
bool request_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// __builtin_cpu_supports would need a run-time library that clang-cl does not link.
Level probe() {
  constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xe6, kSavesTiles = 3u << 17;
  constexpr unsigned kBf16 = 1u << 5, kAmxBf16 = 1u << 22, kAmxTile = 1u << 24;  // older headers lack these
  unsigned a, b, c, d, saved, last_subleaf = 0, amx = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return kBaseline;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &last_subleaf, &b, &c, &amx)) return kBaseline;
  if (!has_all(b, bit_AVX2) || !has_all(saved, kSavesYmm)) return kBaseline;
  if (!has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) || !has_all(saved, kSavesZmm)) return kAvx2;
  if (last_subleaf < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d) || !has_all(a, kBf16)) return kAvx512;
  return has_all(amx, kAmxBf16 | kAmxTile) && has_all(saved, kSavesTiles) && request_tiles() ? kAmx : kAvx512Bf16;
}

#elif defined(IMPASTO_HAS_NEON)

enum Level { kNeon, kFp16, kBf16 };

Level probe() {
#if defined(__linux__)
  constexpr unsigned long kAsimdHp = 1ul << 10, kHasBf16 = 1ul << 14;  // older headers lack these
  const bool fp16 = getauxval(AT_HWCAP) & kAsimdHp, bf16 = getauxval(AT_HWCAP2) & kHasBf16;
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool fp16 = has("hw.optional.arm.FEAT_FP16"), bf16 = has("hw.optional.arm.FEAT_BF16");
#else
  const bool fp16 = false, bf16 = false;
#endif
  return !fp16 ? kNeon : bf16 ? kBf16 : kFp16;
}

#else

int probe() { return 0; }

#endif

}  // namespace

std::vector<Isa> instruction_sets() {
  [[maybe_unused]] static const auto level = probe();
  // The comments say where each has passed the native tests. An emulator says nothing about speed.
  constexpr bool kProven = true;
  return {
      {"portable", &portable_kernels, nullptr, nullptr, true, kProven},  // AMD Zen 3; aarch64 under QEMU
#ifdef IMPASTO_HAS_AVX2
      {"avx2", &avx2_kernels, nullptr, nullptr, level >= kAvx2, kProven},  // AMD Zen 3
#endif
#ifdef IMPASTO_HAS_AVX512
      {"avx512", &avx512_kernels, nullptr, nullptr, level >= kAvx512, kProven},  // Bochs
#endif
#ifdef IMPASTO_HAS_AVX512_BF16
      {"avx512_bf16", &avx512_kernels, nullptr, &avx512_bf16_kernels, level >= kAvx512Bf16, kProven},  // patched Bochs
#endif
#ifdef IMPASTO_HAS_AMX
      {"amx", &avx512_kernels, nullptr, &amx_kernels, level >= kAmx, kProven},  // patched Bochs
#endif
#ifdef IMPASTO_HAS_NEON
      {"neon", &neon_kernels, nullptr, nullptr, true, kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_NEON_FP16
      {"neon_fp16", &neon_kernels, &neon_fp16_kernels, nullptr, level >= kFp16, kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_NEON_BF16
      {"neon_bf16", &neon_kernels, &neon_fp16_kernels, &neon_bf16_kernels, level >= kBf16, kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_AMX_MODEL
      // For tests: other CPUs' tiles and rounding in AVX2 instructions.
      {"fp16_model", &avx2_kernels, &fp16_model_kernels, nullptr, level >= kAvx2, !kProven},
      {"amx_model", &avx512_model_kernels, nullptr, &amx_model_kernels, level >= kAvx2, !kProven},
#endif
  };
}

}  // namespace impasto
