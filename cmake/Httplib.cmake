# cpp-httplib, the one header that `lmsmith serve` needs. Only its newest release gets security fixes, and the copies in
# Debian 12 and Ubuntu 24.04 are years older, so it is fetched. Leaves LMSMITH_HTTPLIB as its folder, if there is one.
include(Wheels) # for the folder of downloads

# Both make <folder> unless it is there, and leave it missing on a failure.
function(lmsmith_download_httplib folder url expected_sha256)
  if(EXISTS ${folder})
    return()
  endif()
  string(RANDOM suffix)
  set(scratch ${folder}.${suffix})
  message(STATUS "Fetching cpp-httplib into ${folder}")
  file(DOWNLOAD ${url}/LICENSE ${scratch}/LICENSE TLS_VERIFY ON TIMEOUT 10 STATUS status)
  if(status MATCHES "^0;")
    file(DOWNLOAD ${url}/httplib.h ${scratch}/httplib.h TLS_VERIFY ON TIMEOUT 60 STATUS status)
    file(SHA256 ${scratch}/httplib.h sha256)
    if(sha256 STREQUAL expected_sha256)
      file(RENAME ${scratch} ${folder} RESULT lost_to_another_build)
    endif()
  endif()
  file(REMOVE_RECURSE ${scratch})
endfunction()

function(lmsmith_conda_httplib folder versions)
  find_program(LMSMITH_CONDA NAMES micromamba mamba conda)
  if(EXISTS ${folder} OR NOT LMSMITH_CONDA)
    return()
  endif()
  string(RANDOM suffix)
  set(scratch ${folder}.${suffix})
  message(STATUS "Fetching cpp-httplib from conda-forge into ${folder}")
  execute_process(COMMAND ${LMSMITH_CONDA} create --yes --no-deps --prefix ${scratch} --override-channels
                          --channel conda-forge "cpp-httplib${versions}" TIMEOUT 300 OUTPUT_QUIET ERROR_QUIET)
  if(EXISTS ${scratch}/include/httplib.h)
    file(COPY_FILE ${scratch}/share/licenses/httplib/LICENSE ${scratch}/include/LICENSE RESULT status)
    file(RENAME ${scratch}/include ${folder} RESULT lost_to_another_build)
  endif()
  file(REMOVE_RECURSE ${scratch})
endfunction()

set(lmsmith_httplib_release 0.53.1)
set(LMSMITH_HTTPLIB "" CACHE PATH "A folder that holds httplib.h, in place of the one that is fetched")
set(LMSMITH_HTTPLIB_URL https://raw.githubusercontent.com/yhirose/cpp-httplib
    CACHE STRING "Where cpp-httplib's files are, in a folder for each release")
if(NOT LMSMITH_HTTPLIB)
  set(fetched ${lmsmith_downloads}/cpp-httplib/${lmsmith_httplib_release})
  lmsmith_download_httplib(${fetched} ${LMSMITH_HTTPLIB_URL}/v${lmsmith_httplib_release}
                           bc69d53636a8757cb24a1deb9880bf7e2fdae3a80bbc759e145b8c80913cbfa3)
  if(NOT EXISTS ${fetched}) # as behind a proxy for packages alone
    set(fetched ${lmsmith_downloads}/cpp-httplib/up-to-${lmsmith_httplib_release})
    lmsmith_conda_httplib(${fetched} ">=0.43.2,<=${lmsmith_httplib_release}")
  endif()
  if(EXISTS ${fetched})
    set(LMSMITH_HTTPLIB ${fetched})
  endif()
endif()
