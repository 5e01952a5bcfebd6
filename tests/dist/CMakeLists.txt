lmsmith_tests(dist USES train)
add_dependencies(dist_tests lmsmith_cli)
