lmsmith_tests(engine USES engine)
