# Cross-compiles for Windows with Zig, which PyPI has as `ziglang`. ZIG is the program.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
# Zig builds its C++ library again for each level of optimisation, so CMake's trials get ours.
set(zig_options -target x86_64-windows-gnu -mcpu=baseline -O3 -s)
set(CMAKE_C_COMPILER "${ZIG}" cc ${zig_options})
set(CMAKE_CXX_COMPILER "${ZIG}" c++ ${zig_options})
set(CMAKE_RC_COMPILER "${ZIG}")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
