lmsmith_tests(dist USES engine)
add_dependencies(dist_tests lmsmith_cli)
