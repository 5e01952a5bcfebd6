lmsmith_tests(core USES io)
