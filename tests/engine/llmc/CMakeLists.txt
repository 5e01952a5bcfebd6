lmsmith_tests(llmc USES engine)
