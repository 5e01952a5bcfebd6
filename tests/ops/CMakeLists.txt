lmsmith_tests(ops USES ops models optim cuda_target)
