lmsmith_tests(api USES library)
