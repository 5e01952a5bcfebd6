lmsmith_tests(ops USES backends ops models optim cuda_target)
