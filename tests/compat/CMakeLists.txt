lmsmith_tests(compat USES compat)
