# Each .cpp here is a libFuzzer program, build/tests/fuzz_<name>, and seeds/<name> holds inputs to start it from.
# tests/fuzz/run builds and runs them.
if(NOT LMSMITH_FUZZ)
  return()
endif()

add_custom_target(fuzzers)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} ${source})
  # It links the rooms whose headers it includes.
  file(STRINGS ${source} rooms REGEX "^#include \"[a-z]+/")
  list(TRANSFORM rooms REPLACE "^#include \"([a-z]+)/.*" "lmsmith_\\1")
  list(REMOVE_ITEM rooms lmsmith_lmsmith)
  target_link_libraries(fuzz_${name} PRIVATE ${rooms})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
