# The C library, shared and static, with impasto-run and the install rules.
enable_language(C)
include(GNUInstallDirs)

set(sources api archive bundle checkpoint cpu_backend crash_marker denoising error file fitting job job_plan json
    lora model number_types opencl_backend opencl_driver opencl_trials phase pictures prompt sampling tensor_file
    text_encoding tokenizer weight_reader)
list(TRANSFORM sources REPLACE ".+" "src/library/\\0.cpp")
add_library(impasto_library OBJECT ${sources})
target_include_directories(impasto_library PUBLIC include src)
target_compile_definitions(impasto_library PRIVATE NOMINMAX _CRT_SECURE_NO_WARNINGS)
# Quantising on load has to round as the gguf package does.
impasto_options(impasto_library -ffp-contract=off)
# As one file it compiles in a third of the time.
set_target_properties(impasto_library PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

get_property(kernel_objects GLOBAL PROPERTY IMPASTO_KERNEL_OBJECTS)
set(objects $<TARGET_OBJECTS:impasto_library> $<TARGET_OBJECTS:impasto_cpu> ${kernel_objects})
add_library(impasto SHARED ${objects})
add_library(impasto_static STATIC ${objects})
foreach(target impasto impasto_static)
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endforeach()
set_target_properties(impasto PROPERTIES SOVERSION 1)

# Only the header's names are exported. Hidden visibility is not enough, since the C++ library's templates override it.
if(WIN32)
  file(STRINGS include/impasto.h exported REGEX "^IMPASTO_API")
  set(definition "EXPORTS\n")
  foreach(line IN LISTS exported)
    if(line MATCHES "(impasto_[a-z_]+)\\(")
      string(APPEND definition "  ${CMAKE_MATCH_1}\n")
    endif()
  endforeach()
  file(GENERATE OUTPUT impasto.def CONTENT "${definition}")
  target_sources(impasto PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/impasto.def)
  set_target_properties(impasto PROPERTIES PREFIX "")
else()
  set_target_properties(impasto_static PROPERTIES OUTPUT_NAME impasto)
  if(APPLE)
    target_link_options(impasto PRIVATE "LINKER:-exported_symbol,_impasto_*")
  else()
    target_link_options(impasto PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
  endif()
endif()

add_executable(impasto-run examples/impasto_run.c examples/pictures.c)
target_link_libraries(impasto-run PRIVATE impasto)
impasto_options(impasto-run)
if(WIN32)
  target_compile_definitions(impasto-run PRIVATE _CRT_SECURE_NO_WARNINGS)
  target_link_libraries(impasto-run PRIVATE shell32)
endif()
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(impasto-run PROPERTIES C_STANDARD 99
                      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${libraries}")

install(TARGETS impasto impasto_static EXPORT impasto)
install(TARGETS impasto-run)
install(FILES include/impasto.h TYPE INCLUDE)
install(EXPORT impasto NAMESPACE impasto:: FILE impasto-targets.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/impasto)
install(FILES cmake/impasto-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/impasto)
