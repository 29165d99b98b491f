add_executable(native_tests main.cpp plain.cpp)
target_link_libraries(native_tests PRIVATE impasto_cpu)
impasto_options(native_tests)

# AVX-512's vector and tile sizes in AVX2 instructions, so that its blocking is tested on CPUs without it.
if(IMPASTO_X86_64)
  impasto_add_kernels(native_tests wide ${avx2} -DIMPASTO_AVX512_GEOMETRY -Wno-psabi)
endif()
