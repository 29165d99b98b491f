add_executable(native_tests main.cpp plain.cpp)
target_link_libraries(native_tests PRIVATE impasto_cpu)
impasto_options(native_tests)
