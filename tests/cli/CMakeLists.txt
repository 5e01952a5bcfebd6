lmsmith_tests(cli USES backends formats)
get_property(httplib GLOBAL PROPERTY LMSMITH_HTTPLIB)
target_compile_definitions(cli_tests PRIVATE LMSMITH_STORED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/stored_runs"
                                             LMSMITH_SERVES=$<BOOL:${httplib}>)
add_dependencies(cli_tests lmsmith_cli)
