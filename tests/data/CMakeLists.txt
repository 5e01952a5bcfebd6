lmsmith_tests(data USES data)
find_package(LibArchive REQUIRED)
target_link_libraries(data_tests PRIVATE LibArchive::LibArchive)
target_include_directories(data_tests SYSTEM PRIVATE ${LMSMITH_ZLIB_INCLUDE} ${LMSMITH_ZSTD_INCLUDE})
