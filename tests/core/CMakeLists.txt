lmsmith_tests(core USES core)
