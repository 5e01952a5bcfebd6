# The libraries that libraries.sh builds. Most are compiled from a list of files, with the settings for Windows that
# their makers ship: their own build systems would spend minutes asking the compiler what Windows has.
cmake_minimum_required(VERSION 3.25)
project(lmsmith_windows_libraries C CXX)

set(from ${LMSMITH_LIBRARIES}/src)
set(CMAKE_INSTALL_MESSAGE NEVER)
string(REPLACE "-O3" "-O2" CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}")
set(CMAKE_CXX_FLAGS_RELEASE ${CMAKE_C_FLAGS_RELEASE})
add_compile_options(-w)

# library(<name> <folder> [SHARED] HEADERS <file>... SOURCES <pattern>... [EXCEPT <regex>] [DEFINE <macro>...])
function(library name folder)
  cmake_parse_arguments(arg SHARED EXCEPT "HEADERS;SOURCES;DEFINE" ${ARGN})
  list(TRANSFORM arg_HEADERS PREPEND ${from}/${folder}/)
  list(TRANSFORM arg_SOURCES PREPEND ${from}/${folder}/)
  file(GLOB sources ${arg_SOURCES})
  if(arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "${arg_EXCEPT}")
  endif()
  set(BUILD_SHARED_LIBS ${arg_SHARED})
  add_library(${name} ${sources})
  target_include_directories(${name} PUBLIC ${from}/${folder})
  target_compile_definitions(${name} PRIVATE ${arg_DEFINE})
  install(TARGETS ${name})
  install(FILES ${arg_HEADERS} TYPE INCLUDE)
endfunction()

library(csv libcsv SHARED HEADERS csv.h SOURCES libcsv.c) # as the LGPL has it
library(utf8proc utf8proc HEADERS utf8proc.h SOURCES utf8proc.c DEFINE UTF8PROC_STATIC)
library(lz4 lz4/lib SOURCES lz4.c lz4hc.c)
library(bz2 bzip2 SOURCES blocksort.c bzlib.c compress.c crctable.c decompress.c huffman.c randtable.c)

library(zstd libzstd/lib HEADERS zstd.h zstd_errors.h SOURCES common/*.c compress/*.c decompress/*.c
        DEFINE ZSTD_DISABLE_ASM)
file(GLOB sources ${from}/libzstd/lib/compress/*.c) # which only the tests use
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-O0;-DZSTD_NO_INLINE")

library(lzma xz-utils/src/liblzma SOURCES */*.c ../common/tuklib_physmem.c
        EXCEPT "_small|_tablegen|_mt\\.c|outqueue|cputhreads" DEFINE HAVE_CONFIG_H LZMA_API_STATIC)
foreach(folder api check common delta lz lzma rangecoder simple ../common ../../windows/vs2019)
  target_include_directories(lzma PRIVATE ${from}/xz-utils/src/liblzma/${folder})
endforeach()

library(archive libarchive/libarchive HEADERS archive.h archive_entry.h SOURCES *.c
        EXCEPT "_(disk|extract|match|all|by_|support_format_(7zip|ar\\.|cab|cpio|iso|lha|mtree|rar|warc|xar))[^/]*$"
        DEFINE LIBARCHIVE_STATIC LZMA_API_STATIC __LIBARCHIVE_CONFIG_H_INCLUDED NTDDI_VERSION=0x06010000
               PLATFORM_CONFIG_H="../contrib/android/config/windows_host.h"
               HAVE_ZLIB_H HAVE_BZLIB_H HAVE_LZMA_H HAVE_LIBLZMA HAVE_LZ4_H HAVE_LZ4HC_H HAVE_LIBLZ4)
target_include_directories(archive PRIVATE ${from}/xz-utils/src/liblzma/api)
target_precompile_headers(archive PRIVATE ${from}/libarchive/libarchive/archive_platform.h)
target_link_libraries(archive PRIVATE bz2 lz4)

# With Windows' own TLS and certificates.
library(curl curl/lib SHARED SOURCES *.c vauth/*.c vtls/*.c vquic/*.c
        DEFINE BUILDING_LIBCURL HTTP_ONLY ENABLE_IPV6 USE_SCHANNEL USE_WINDOWS_SSPI)
target_include_directories(curl PRIVATE ${from}/curl/include)
target_precompile_headers(curl PRIVATE ${from}/curl/lib/curl_setup.h)
target_link_libraries(curl PRIVATE bcrypt crypt32 ws2_32)
install(DIRECTORY ${from}/curl/include/curl TYPE INCLUDE FILES_MATCHING PATTERN *.h)

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # their options yield to these variables
set(FMT_INSTALL ON)
add_subdirectory(${from}/fmtlib fmt)
add_subdirectory(/usr/src/googletest googletest)
set(PCRE2_SUPPORT_JIT ON CACHE BOOL "")
set(PCRE2_BUILD_PCRE2GREP OFF CACHE BOOL "")
set(PCRE2_BUILD_TESTS OFF CACHE BOOL "")
add_subdirectory(${from}/pcre2 pcre2)

# These are only headers, and so the same as this machine's.
install(DIRECTORY /usr/include/CLI /usr/include/hwy /usr/include/nlohmann /usr/include/toml++ TYPE INCLUDE)
install(FILES /usr/include/xxhash.h TYPE INCLUDE)
install(DIRECTORY /usr/share/cmake/CLI11 /usr/share/cmake/nlohmann_json DESTINATION share/cmake)
