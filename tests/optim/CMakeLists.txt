lmsmith_tests(optim USES backends)
