lmsmith_tests(backends USES backends)
