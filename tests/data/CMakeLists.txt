lmsmith_tests(data USES data)
target_include_directories(data_tests SYSTEM PRIVATE ${LMSMITH_ZLIB_INCLUDE} ${LMSMITH_ZSTD_INCLUDE})
