#!/usr/bin/env bash
# Builds and runs the native tests, with warnings as errors. With no argument: asan, tsan and aarch64.
#
#   plain    as shipped; set CXX to try another compiler
#   asan     AddressSanitizer and UndefinedBehaviorSanitizer
#   tsan     ThreadSanitizer
#   aarch64  cross-compiled and emulated (Debian: g++-aarch64-linux-gnu qemu-user)
set -euo pipefail
native=$(cd "$(dirname "$0")/.." && pwd)

check() {
  local build="$native/../build/native-$1" launcher=() seeds=40 options
  case $1 in
    plain) options=(-DCMAKE_BUILD_TYPE=Release) seeds=300 ;;
    asan) options=("-DCMAKE_CXX_FLAGS=-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all") ;;
    tsan)
      options=("-DCMAKE_CXX_FLAGS=-Og -g1 -fsanitize=thread") seeds=15
      # TSan cannot place its shadow memory under the address randomisation of recent kernels.
      if setarch -R true 2>/dev/null; then launcher=(setarch -R); fi
      ;;
    aarch64)
      options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
      launcher=(qemu-aarch64)
      ;;
    *) echo "Unknown mode '$1'. Choose from: plain, asan, tsan, aarch64." >&2 && exit 2 ;;
  esac
  echo "== $1"
  cmake -S "$native" -B "$build" -DIMPASTO_WERROR=ON "${options[@]}" >/dev/null
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}" >/dev/null
  # Shared code in a kernel object could end up serving a CPU that lacks its instructions: see kernels.cpp.
  if find "$build" -name kernels.cpp.o -exec nm -gC {} + | grep ' [TW] '; then
    echo "The kernels must export no function, but export those above." >&2 && exit 1
  fi
  ${launcher[@]+"${launcher[@]}"} "$build/tests/native_tests" "$seeds"
}

if [ $# -eq 0 ]; then set -- asan tsan aarch64; fi
for mode in "$@"; do check "$mode"; done
