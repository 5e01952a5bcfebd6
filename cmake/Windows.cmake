# What every target needs on Windows, whether it is built by MinGW or by clang-cl.

add_compile_definitions(_WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN NOMINMAX= NOGDI _CRT_SECURE_NO_WARNINGS _USE_MATH_DEFINES)

math(EXPR stack_bytes "8 << 20") # of each thread, as on Linux
if(MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:/utf-8;/bigobj>")
  add_link_options(LINKER:/STACK:${stack_bytes})
  set(lmsmith_manifest ${PROJECT_SOURCE_DIR}/packaging/windows/lmsmith.manifest)
else()
  enable_language(RC)
  set(CMAKE_CXX_ARCHIVE_FINISH "") # ar has made the index, which takes seconds
  # The libraries are the static ones of libraries.sh. libarchive does not say what it needs.
  add_compile_definitions(LIBARCHIVE_STATIC PCRE2_STATIC UTF8PROC_STATIC)
  string(PREPEND CMAKE_CXX_STANDARD_LIBRARIES "-L${LMSMITH_LIBRARIES}/lib -llzma -lbz2 -llz4 -l:libz.a -lbcrypt ")
  # GCC spills AVX's registers to a stack that it has not aligned for them (its bug 54412).
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wa,-mbig-obj,-muse-unaligned-vector-move>)
  add_link_options(LINKER:--stack,${stack_bytes})
  set(lmsmith_manifest ${PROJECT_SOURCE_DIR}/packaging/windows/lmsmith.rc)

  # Exceptions cross into modules, so all share one runtime.
  foreach(name libstdc++-6 libgcc_s_seh-1 libwinpthread-1)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name}.dll OUTPUT_VARIABLE file
                    OUTPUT_STRIP_TRAILING_WHITESPACE)
    list(APPEND LMSMITH_DLLS ${file})
  endforeach()
endif()

foreach(name curl csv)
  find_file(LMSMITH_${name}_DLL lib${name}.dll PATH_SUFFIXES bin)
  if(LMSMITH_${name}_DLL)
    list(APPEND LMSMITH_DLLS ${LMSMITH_${name}_DLL})
  endif()
endforeach()
# A program's DLLs must lie beside it.
foreach(folder ${PROJECT_BINARY_DIR} ${PROJECT_BINARY_DIR}/tests)
  file(COPY ${LMSMITH_DLLS} DESTINATION ${folder})
endforeach()
