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
extern const Products avx2_bytes_kernels, avx512_bytes_kernels, vnni_bytes_kernels, amx_bytes_kernels;
extern const Products dot_bytes_kernels, i8mm_bytes_kernels, vnni_bytes_model_kernels, amx_bytes_model_kernels;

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

// The best products of bytes for AVX-512's panels, up to a level. Levels say nothing of these instructions.
[[maybe_unused]] const Products* wide_bytes([[maybe_unused]] Level level) {
  [[maybe_unused]] constexpr unsigned kVnni = 1u << 11, kAmxInt8 = 1u << 25;
  unsigned a, b, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
#ifdef IMPASTO_HAS_AMX_BYTES
  if (level == kAmx && has_all(d, kAmxInt8)) return &amx_bytes_kernels;
#endif
#ifdef IMPASTO_HAS_VNNI_BYTES
  return has_all(c, kVnni) ? &vnni_bytes_kernels : &avx512_bytes_kernels;
#else
  return nullptr;
#endif
}

#elif defined(IMPASTO_HAS_NEON)

enum Level { kNeon, kFp16, kBf16 };

// An extension, as Linux and macOS name it. Older headers lack the bits.
struct Feature {
  bool in_second_word;
  int bit;
  const char* name;
};
constexpr Feature kHalves{false, 10, "hw.optional.arm.FEAT_FP16"}, kDot{false, 20, "hw.optional.arm.FEAT_DotProd"};
constexpr Feature kBfloats{true, 14, "hw.optional.arm.FEAT_BF16"}, kI8mm{true, 13, "hw.optional.arm.FEAT_I8MM"};

bool has([[maybe_unused]] const Feature& feature) {
#if defined(__linux__)
  return getauxval(feature.in_second_word ? AT_HWCAP2 : AT_HWCAP) >> feature.bit & 1;
#elif defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature.name, &value, &size, nullptr, 0) == 0 && value != 0;
#else
  return false;
#endif
}

Level probe() { return !has(kHalves) ? kNeon : has(kBfloats) ? kBf16 : kFp16; }

#ifdef IMPASTO_HAS_DOT_BYTES
// The best products of bytes up to a level. Levels say nothing of these instructions.
const Products* neon_bytes(Level level) {
  if (!has(kDot)) return nullptr;
  return level == kBf16 && has(kI8mm) ? &i8mm_bytes_kernels : &dot_bytes_kernels;
}
#endif

#else

int probe() { return 0; }

#endif

}  // namespace

std::vector<Isa> instruction_sets() {
  [[maybe_unused]] static const auto level = probe();
  // The comments say where each has passed the native tests. An emulator says nothing about speed.
  // The products of bytes with AMX have passed them only as a model.
  constexpr bool kProven = true;
  return {
      {"portable", &portable_kernels, nullptr, nullptr, nullptr, true, kProven},  // Zen 3, Zen 5; aarch64 under QEMU
#ifdef IMPASTO_HAS_AVX2
      {"avx2", &avx2_kernels, nullptr, nullptr, &avx2_bytes_kernels, level >= kAvx2, kProven},  // Zen 3, Zen 5
#endif
#ifdef IMPASTO_HAS_AVX512
      {"avx512", &avx512_kernels, nullptr, nullptr, wide_bytes(kAvx512), level >= kAvx512, kProven},  // Zen 5
#endif
#ifdef IMPASTO_HAS_AVX512_BF16
      {"avx512_bf16", &avx512_kernels, nullptr, &avx512_bf16_kernels, wide_bytes(kAvx512Bf16), level >= kAvx512Bf16,
       kProven},  // Zen 5
#endif
#ifdef IMPASTO_HAS_AMX
      {"amx", &avx512_kernels, nullptr, &amx_kernels, wide_bytes(kAmx), level >= kAmx, kProven},  // patched Bochs
#endif
#ifdef IMPASTO_HAS_NEON
      {"neon", &neon_kernels, nullptr, nullptr, nullptr, true, kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_NEON_FP16
      {"neon_fp16", &neon_kernels, &neon_fp16_kernels, nullptr, neon_bytes(kFp16), level >= kFp16, kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_NEON_BF16
      {"neon_bf16", &neon_kernels, &neon_fp16_kernels, &neon_bf16_kernels, neon_bytes(kBf16), level >= kBf16,
       kProven},  // QEMU
#endif
#ifdef IMPASTO_HAS_AMX_MODEL
      // For tests: other CPUs' tiles and rounding in AVX2 instructions.
      {"fp16_model", &avx2_kernels, &fp16_model_kernels, nullptr, nullptr, level >= kAvx2, !kProven},
#ifdef IMPASTO_HAS_VNNI_BYTES_MODEL
      {"vnni_model", &avx512_model_kernels, nullptr, nullptr, &vnni_bytes_model_kernels, level >= kAvx2, !kProven},
#endif
      {"amx_model", &avx512_model_kernels, nullptr, &amx_model_kernels, &amx_bytes_model_kernels, level >= kAvx2,
       !kProven},
#ifdef IMPASTO_HAS_AVX512_BYTES
      // A CPU with VNNI would never run these products of bytes otherwise.
      {"avx512_no_vnni", &avx512_kernels, nullptr, nullptr, &avx512_bytes_kernels, level >= kAvx512, !kProven},
#endif
#endif
  };
}

}  // namespace impasto
