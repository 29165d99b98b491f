#!/usr/bin/env bash
# Builds and runs the native tests, with warnings as errors. With no argument: asan, tsan and aarch64.
#
#   plain    as shipped; set CXX to try another compiler
#   asan     AddressSanitizer and UndefinedBehaviorSanitizer
#   tsan     ThreadSanitizer
#   aarch64  cross-compiled and emulated (Debian: g++-aarch64-linux-gnu qemu-user)
#   bochs    AVX-512, or the sets in BOCHS_SETS, emulated; slow, and bochs.sh says what it needs
#   library  only builds: the C library in asan's folder, for tests/library
set -euo pipefail
native=$(cd "$(dirname "$0")/.." && pwd)

has() { if grep -qs "$1" /proc/cpuinfo; then echo ON; else echo OFF; fi; }

check() {
  local build="$native/../build/native-${1/library/asan}" targets=(native_tests) launcher=() seeds=27 sets=() options
  # Kernels that this CPU cannot run would only add to the build time.
  local own=("-DIMPASTO_AVX512=$(has avx512vl)" "-DIMPASTO_AMX=$(has amx_bf16)" "-DIMPASTO_HAS_REAL_VNNI=$(has avx512_vnni)")
  case $1 in
    plain) options=(-DCMAKE_BUILD_TYPE=Release -DIMPASTO_MODELS=ON) seeds=300 ;;
    asan | library)
      # ASan reports the accesses that these three checks would, and they are much of the build time.
      local checks="-fsanitize=address,undefined -fno-sanitize=null,object-size,pointer-overflow"
      options=("-DCMAKE_CXX_FLAGS=-Og -g1 $checks -fno-sanitize-recover=all" "${own[@]}" -DIMPASTO_MODELS=ON)
      options+=("-DCMAKE_C_FLAGS=-g1 $checks" -DIMPASTO_LIBRARY=ON)
      if [ "$1" = library ]; then targets=(impasto-run library_tests); fi
      ;;
    tsan)
      options=("-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread" -DIMPASTO_AVX512=OFF) seeds=18
      # All sets share out their work with the same code, and the portable one would take most of the time.
      if grep -qs avx2 /proc/cpuinfo; then sets=(avx2) options+=(-DIMPASTO_SLOW_PORTABLE=ON); fi
      # TSan cannot place its shadow memory under the address randomisation of recent kernels.
      if setarch -R true 2>/dev/null; then launcher=(setarch -R); fi
      ;;
    aarch64)
      options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static -DIMPASTO_SLOW_PORTABLE=ON)
      launcher=(qemu-aarch64 -cpu max) sets=(neon neon_fp16 neon_bf16) # every aarch64 CPU has NEON
      ;;
    bochs)
      options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static)
      launcher=("$native/tests/bochs.sh") seeds=9
      read -ra sets <<<"${BOCHS_SETS:-avx512}"
      ;;
    *) echo "Unknown mode '$1'. Choose from: plain, asan, tsan, aarch64, bochs, library." >&2 && exit 2 ;;
  esac
  mkdir -p "$build"
  (
    if command -v flock >/dev/null; then flock 9; fi # asan and library may be asked for at once
    cmake -S "$native" -B "$build" -DCMAKE_BUILD_TYPE=None -DIMPASTO_WERROR=ON -DIMPASTO_TESTS=ON -DIMPASTO_LIBRARY=OFF \
      "${options[@]}"
    cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" --target "${targets[@]}"
  ) 9>"$build/lock" >/dev/null
  if [ "$1" = library ]; then return; fi
  # Shared code in a kernel object could end up serving a CPU that lacks its instructions: see kernels.cpp.
  if find "$build" -name kernels.cpp.o -exec nm -gC {} + | grep ' [TW] '; then
    echo "The kernels must export no function, but export those above." >&2 && exit 1
  fi
  ${launcher[@]+"${launcher[@]}"} "$build/tests/native_tests" "$seeds" ${sets[@]+"${sets[@]}"}
}

if [ $# -eq 0 ]; then set -- asan tsan aarch64; fi
for mode in "$@"; do
  if [ $# -gt 1 ]; then echo "== $mode"; fi
  check "$mode"
done
