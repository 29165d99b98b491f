# A toolchain of Zig alone. ZIG is the program, and ZIG_TARGET is `native` or a target such as x86_64-windows-gnu.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

if(ZIG_TARGET MATCHES "^([^-]+)-(windows|linux)")
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
  string(REPLACE "windows" "Windows" CMAKE_SYSTEM_NAME ${CMAKE_MATCH_2})
  string(REPLACE "linux" "Linux" CMAKE_SYSTEM_NAME ${CMAKE_SYSTEM_NAME})
endif()

# Zig would otherwise use all of this processor's instructions, also in the code that asks which ones a processor has.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET} -mcpu=baseline -O3 -s)
# Linking first builds the C++ library, which takes minutes, and again for each set of options. So CMake's trials do not
# link, but for the first, which is why the line above has the module's own -O3 and -s.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# CMake wants each tool as a program of its own. The rules put Zig's subcommand behind it.
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_RC_COMPILER "${ZIG}")
set(CMAKE_STRIP "" CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE_CXX "${CMAKE_CURRENT_LIST_DIR}/zig_rules.cmake")
