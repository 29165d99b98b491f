# find_package(impasto) gives impasto::impasto, and impasto::impasto_static for projects that enable C++.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/impasto-targets.cmake")
