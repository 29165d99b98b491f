# Builds the CPU back end's extension. Where that cannot be done the package installs without it.
cmake_minimum_required(VERSION 3.18...3.31)
project(impasto LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so Impasto is installed without its CPU kernels.")
  return()
endif()
enable_language(CXX)
# MSVC has no vector extensions, and GCC for Windows does not align the stack for AVX.
if(NOT (CMAKE_CXX_COMPILER_ID MATCHES "Clang|IntelLLVM" OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT WIN32)))
  message(WARNING "The CPU kernels need GCC or Clang (clang-cl on Windows), so Impasto is installed without them.")
  return()
endif()
if(WINDOWS_PYTHON)
  include(tools/backend/windows_python.cmake)
else()
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND)
  message(WARNING "Python's headers were not found, so Impasto is installed without its CPU kernels.")
  return()
endif()

add_subdirectory(native)

execute_process(COMMAND "${Python_EXECUTABLE}" -X utf8 -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC native/src/bindings.cpp)
target_link_libraries(_native PRIVATE impasto_cpu)
install(TARGETS _native LIBRARY DESTINATION impasto/backends/cpu)
