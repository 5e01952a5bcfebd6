# Offers lmsmith_cudnn_headers: the headers of cuDNN and of its C++ front end. It links nothing, since cuDNN is opened
# at run time. Without either, attention uses our own kernels.

set(frontend_version 1.16.0)
set(frontend_sha256 5c4a8fc573d85a86e08b15d9bf37f729e2487298781867a492a59cde6ac295e2)

# NVIDIA publishes the headers in a Python package. pip fetches that one file from the index that the machine is set up
# with; nothing in it is installed or run.
function(lmsmith_fetch_cudnn_frontend folder)
  find_program(LMSMITH_PYTHON python3)
  string(RANDOM suffix)
  set(scratch ${folder}.${suffix})
  message(STATUS "Fetching cudnn-frontend ${frontend_version} into ${folder}")
  execute_process(COMMAND ${LMSMITH_PYTHON} -m pip download nvidia-cudnn-frontend==${frontend_version} --dest ${scratch}
                          --no-deps --only-binary=:all: --python-version 3.11 --platform manylinux_2_28_x86_64
                          --retries 1 --timeout 20 OUTPUT_QUIET ERROR_QUIET)
  file(GLOB wheel ${scratch}/*.whl)
  if(wheel)
    file(SHA256 ${wheel} sha256)
    if(sha256 STREQUAL frontend_sha256)
      file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${scratch} PATTERNS include/*)
      file(RENAME ${scratch}/include ${folder} RESULT lost_to_another_build)
    else()
      message(WARNING "cudnn-frontend has the SHA-256 ${sha256}, not ${frontend_sha256}; it is not used")
    endif()
  endif()
  file(REMOVE_RECURSE ${scratch})
endfunction()

option(LMSMITH_CUDNN "Use cuDNN's attention where its headers are found" ON)
if(NOT LMSMITH_CUDNN)
  lmsmith_found("cuDNN" "off (LMSMITH_CUDNN=OFF)")
  return()
endif()

find_path(LMSMITH_CUDNN_INCLUDE cudnn_version.h HINTS ENV CUDNN_HOME ENV CUDNN_PATH ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include DOC "The folder of cuDNN's headers")
if(NOT LMSMITH_CUDNN_INCLUDE)
  lmsmith_found("cuDNN" "not found, so attention will be slower (install cuDNN 9, or set CUDNN_HOME)")
  return()
endif()
file(STRINGS ${LMSMITH_CUDNN_INCLUDE}/cudnn_version.h cudnn_version REGEX "#define CUDNN_(MAJOR|MINOR|PATCHLEVEL) ")
list(TRANSFORM cudnn_version REPLACE "[^0-9]" "")
list(JOIN cudnn_version "." cudnn_version)
if(cudnn_version VERSION_LESS 9)
  lmsmith_found("cuDNN" "${cudnn_version} is too old, so attention will be slower (install cuDNN 9)")
  return()
endif()

set(cache ${PROJECT_BINARY_DIR})
if(DEFINED ENV{XDG_CACHE_HOME})
  set(cache $ENV{XDG_CACHE_HOME}/lmsmith)
elseif(DEFINED ENV{HOME})
  set(cache $ENV{HOME}/.cache/lmsmith)
endif()
# The headers refer to their own folder as "include".
set(LMSMITH_CUDNN_FRONTEND ${cache}/cudnn-frontend/${frontend_version}/include CACHE PATH "The folder of cudnn_frontend.h")
if(NOT EXISTS ${LMSMITH_CUDNN_FRONTEND})
  lmsmith_fetch_cudnn_frontend(${LMSMITH_CUDNN_FRONTEND})
endif()
if(NOT EXISTS ${LMSMITH_CUDNN_FRONTEND}/cudnn_frontend.h)
  lmsmith_found("cuDNN" "not used, since pip could not fetch cudnn-frontend ${frontend_version}; \
-DLMSMITH_CUDNN_FRONTEND=DIR names a copy of its headers")
  return()
endif()

add_library(lmsmith_cudnn_headers INTERFACE)
target_include_directories(lmsmith_cudnn_headers SYSTEM INTERFACE ${LMSMITH_CUDNN_FRONTEND} ${LMSMITH_CUDNN_INCLUDE}
                           ${CUDAToolkit_INCLUDE_DIRS})
set(LMSMITH_HAVE_CUDNN ON)
lmsmith_found("cuDNN" "${cudnn_version}, through cudnn-frontend ${frontend_version}")
