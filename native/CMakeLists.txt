# The kernels as a static library with no Python in it. Configure this folder by itself to build the native tests.
cmake_minimum_required(VERSION 3.18...3.31)
project(impasto_cpu LANGUAGES CXX)

option(IMPASTO_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Takes options as GCC spells them, which clang-cl accepts behind a prefix.
function(impasto_options target)
  set(options -Wall -Wextra -Wshadow ${ARGN})
  if(IMPASTO_WERROR)
    list(APPEND options -Werror)
  endif()
  if(MSVC)
    list(TRANSFORM options PREPEND "/clang:")
  endif()
  target_compile_options(${target} PRIVATE ${options})
endfunction()

# One copy of the kernels, exported as `<name>_kernels` and added to `library`. Further arguments are compiler options.
function(impasto_add_kernels library name)
  add_library(kernels_${name} OBJECT ${impasto_cpu_SOURCE_DIR}/src/kernels/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE IMPASTO_KERNEL_SET=${name}_kernels)
  impasto_options(kernels_${name} -ffp-contract=fast -fno-math-errno ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Keep the FMAs fused and the batches interleaved as written. -O3 would only add to the build time.
    target_compile_options(kernels_${name} PRIVATE --param=avoid-fma-max-bits=0 -fno-tree-ter $<$<CONFIG:Release>:-O2>)
  endif()
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(${library} PRIVATE IMPASTO_HAS_${upper})
endfunction()

add_library(impasto_cpu STATIC src/isa.cpp src/packing.cpp src/pages.cpp src/partition.cpp src/thread_pool.cpp)
target_include_directories(impasto_cpu PUBLIC src)
target_compile_features(impasto_cpu PUBLIC cxx_std_17)
target_link_libraries(impasto_cpu PUBLIC Threads::Threads)
impasto_options(impasto_cpu)

# The compiler is asked, since CMAKE_SYSTEM_PROCESSOR has many spellings and is wrong in some cross builds.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IMPASTO_X86_64)
check_cxx_symbol_exists(__aarch64__ "" IMPASTO_AARCH64)

impasto_add_kernels(impasto_cpu portable)
if(IMPASTO_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  impasto_add_kernels(impasto_cpu avx2 ${avx2})
  impasto_add_kernels(impasto_cpu avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
elseif(IMPASTO_AARCH64)
  impasto_add_kernels(impasto_cpu neon -DIMPASTO_NEON)
  # GCC would hoist the inner loop's loads until its sums no longer fit the registers.
  target_compile_options(kernels_neon PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_subdirectory(tests)
endif()
