lmsmith_tests(train USES train)
