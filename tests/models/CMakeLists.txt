lmsmith_tests(models USES models)
