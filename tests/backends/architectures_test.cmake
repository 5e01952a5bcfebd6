# Run with `cmake -P`.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/CudaArchitectures.cmake)

set(cuda_11 35 37 50 52 60 61 70 75 80 86)
set(cuda_12 50 52 60 61 70 75 80 86 89 90)
set(cuda_13 75 80 86 89 90 100 110 103 120 121)

function(expect what actual pattern)
  if(NOT actual MATCHES "^${pattern}$")
    message(SEND_ERROR "${what}: got '${actual}', not '${pattern}'")
  endif()
endfunction()

function(expect_native toolkit cards architectures advice)
  lmsmith_native_architectures(found dropped "${${toolkit}}" "${cards}")
  expect("${toolkit} on ${cards}" "${found}|${dropped}" "${architectures}\\|${advice}")
endfunction()

expect_native(cuda_13 70 "" ".*sm_70.*needs CUDA 12")
expect_native(cuda_13 "61;89" 89 ".*sm_61.*needs CUDA 12")
expect_native(cuda_12 37 "" ".*needs CUDA 11.8")
expect_native(cuda_12 70 70 "")
expect_native(cuda_12 120 90-virtual "")
expect_native(cuda_13 "" 90 "")

lmsmith_portable_architectures(found "${cuda_13}")
expect("packages with CUDA 13" "${found}" "75-real;80-real;89;90a;100-real;120-real")
lmsmith_portable_architectures(found "${cuda_11}")
expect("packages with CUDA 11" "${found}" "75-real;80")
