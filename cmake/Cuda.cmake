# Finds the CUDA toolkit and chooses the cards to compile for. It sets
#   LMSMITH_HAVE_CUDA      the CUDA language is enabled, and the CUDA:: targets exist
#   LMSMITH_HAVE_HOPPER    sm_90a is among CMAKE_CUDA_ARCHITECTURES
#   LMSMITH_HAVE_CUDNN     the target lmsmith_cudnn_headers exists

set(LMSMITH_HAVE_CUDA OFF)
set(LMSMITH_HAVE_HOPPER OFF)
set(LMSMITH_HAVE_CUDNN OFF)

if(NOT LMSMITH_CUDA)
  lmsmith_found("CUDA" "off (LMSMITH_CUDA=OFF)")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(LMSMITH_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
               PATH_SUFFIXES bin)
  if(NOT LMSMITH_NVCC)
    lmsmith_found("CUDA" "no toolkit (nvcc) found, so this build runs on the CPU only")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${LMSMITH_NVCC} CACHE FILEPATH "CUDA compiler")
endif()

# Every card from Turing on that the toolkit knows; later ones compile the PTX.
function(lmsmith_portable_architectures result)
  set(architectures 75-real 80 90a)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

function(lmsmith_local_architectures result)
  find_program(LMSMITH_NVIDIA_SMI nvidia-smi PATHS /usr/lib/wsl/lib)
  execute_process(COMMAND ${LMSMITH_NVIDIA_SMI} --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${cards}")
  list(TRANSFORM architectures REPLACE "\\." "")
  if(failed OR NOT architectures)
    set(architectures 90)
  endif()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

# The compiler is tried with its own default, so that the choice can depend on its version.
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT architectures)
  set(architectures "$ENV{CUDAARCHS}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

if(architectures STREQUAL "portable")
  lmsmith_portable_architectures(architectures)
elseif(NOT architectures OR architectures STREQUAL "native")
  lmsmith_local_architectures(architectures)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  # Hopper's own instructions need the "a" target, whose PTX runs on no other card.
  list(TRANSFORM architectures REPLACE "^90a?(-real)?$" "90a-real")
else()
  list(TRANSFORM architectures REPLACE "^90a" "90")
endif()
list(REMOVE_DUPLICATES architectures)
set(CMAKE_CUDA_ARCHITECTURES ${architectures})

set(LMSMITH_HAVE_CUDA ON)
if("90a-real" IN_LIST architectures)
  set(LMSMITH_HAVE_HOPPER ON)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers>")
if(NOT CMAKE_CUDA_FLAGS MATCHES "(^| )(-G|--device-debug)( |$)") # nvcc warns when it gets both
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
endif()

list(JOIN architectures ", " cards)
string(REPLACE "-real" "" cards "${cards}")
lmsmith_found("CUDA" "${CMAKE_CUDA_COMPILER_VERSION} (${CMAKE_CUDA_COMPILER}), for compute capability ${cards}")
include(Cudnn)
