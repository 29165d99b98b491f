# For cross-compiling: the module is for the Python in the folder WINDOWS_PYTHON, which FindPython cannot run.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB library "${WINDOWS_PYTHON}/libs/python3??.lib")
if(NOT library MATCHES "python(3[0-9]+)\\.lib$")
  message(FATAL_ERROR "${WINDOWS_PYTHON} has no libs/python3XX.lib.")
endif()
set(NB_SUFFIX ".cp${CMAKE_MATCH_1}-win_amd64.pyd")
set(SKBUILD_SOABI "")  # it is this machine's, and nanobind would prefer it
set(Python_INCLUDE_DIRS "${WINDOWS_PYTHON}/include")
add_library(Python::Module INTERFACE IMPORTED)
target_link_libraries(Python::Module INTERFACE "${library}")
