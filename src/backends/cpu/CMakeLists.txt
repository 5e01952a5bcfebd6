# The kernels are built once for each instruction set, as modules, and the `cpu` module opens the one that suits.

find_path(LMSMITH_HIGHWAY_DIR hwy/highway.h)
if(NOT LMSMITH_HIGHWAY_DIR)
  message(FATAL_ERROR "The CPU back end needs Highway's headers: install libhwy-dev")
endif()

lmsmith_module(cpu USES runtime SOURCES open.cpp)

file(GLOB kernels CONFIGURE_DEPENDS *.cpp)
list(FILTER kernels EXCLUDE REGEX "/open\\.cpp$")

function(lmsmith_cpu_kernels isa)
  lmsmith_module(cpu-${isa} USES runtime SOURCES ${kernels})
  set(target lmsmith_cpu-${isa}_module)
  add_dependencies(lmsmith_cpu_module ${target})
  target_include_directories(${target} SYSTEM PRIVATE ${LMSMITH_HIGHWAY_DIR})
  target_compile_options(${target} PRIVATE ${ARGN} -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
  target_compile_definitions(${target} PRIVATE HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES HWY_IS_DEBUG_BUILD=0)
  if(LMSMITH_SANITIZE MATCHES address) # tracking every vector temporary would double the time to compile
    target_compile_options(${target} PRIVATE -fno-sanitize-address-use-after-scope)
  endif()
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  lmsmith_cpu_kernels(baseline -march=x86-64-v2)
  lmsmith_cpu_kernels(avx2 -march=x86-64-v3)
  lmsmith_cpu_kernels(avx512 -march=x86-64-v4)
else()
  lmsmith_cpu_kernels(baseline)
endif()
