lmsmith_tests(cli USES backends formats)
target_compile_definitions(cli_tests PRIVATE LMSMITH_STORED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/stored_runs")
add_dependencies(cli_tests lmsmith_cli)
