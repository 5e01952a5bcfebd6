# Finds the CUDA toolkit and chooses the cards to compile for. It sets
#   LMSMITH_HAVE_CUDA      the CUDA language is enabled, and the CUDA:: targets exist
#   LMSMITH_HAVE_HOPPER    sm_90a is among CMAKE_CUDA_ARCHITECTURES

set(LMSMITH_HAVE_CUDA OFF)
set(LMSMITH_HAVE_HOPPER OFF)

if(NOT LMSMITH_CUDA)
  lmsmith_found("CUDA" "off (LMSMITH_CUDA=OFF)")
  return()
elseif(MINGW)
  lmsmith_found("CUDA" "off, since nvcc for Windows works only with MSVC")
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

include(CudaArchitectures)
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT architectures)
  set(architectures "$ENV{CUDAARCHS}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # the compiler is tried with its own default, and then asked what it knows
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# Debian 12's CMake stops with an error unless this target exists, and new toolkits have dropped its library.
if(CMAKE_VERSION VERSION_LESS 3.26 AND NOT TARGET CUDA::nvToolsExt)
  add_library(CUDA::nvToolsExt INTERFACE IMPORTED)
endif()
find_package(CUDAToolkit REQUIRED)

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
if(architectures STREQUAL "portable")
  lmsmith_portable_architectures(architectures "${known}")
elseif(NOT architectures OR architectures STREQUAL "native")
  lmsmith_local_cards(cards)
  lmsmith_native_architectures(architectures dropped "${known}" "${cards}")
  if(NOT architectures)
    lmsmith_found("CUDA" "${CMAKE_CUDA_COMPILER_VERSION} ${dropped}, so this build runs on the CPU only")
    return()
  elseif(dropped)
    lmsmith_found("a card left out" "CUDA ${CMAKE_CUDA_COMPILER_VERSION} ${dropped}")
  endif()
endif()
# Hopper's kernels take tensor maps, which are aligned beyond what MSVC can pass (its error C2719).
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12 AND NOT MSVC)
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
if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/utf-8,/bigobj,/permissive-,/Zc:preprocessor>")
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers>")
endif()
if(NOT CMAKE_CUDA_FLAGS MATCHES "(^| )(-G|--device-debug)( |$)") # nvcc warns when it gets both
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
endif()

list(JOIN architectures ", " cards)
string(REPLACE "-real" "" cards "${cards}")
lmsmith_found("CUDA" "${CMAKE_CUDA_COMPILER_VERSION} (${CMAKE_CUDA_COMPILER}), for compute capability ${cards}")
