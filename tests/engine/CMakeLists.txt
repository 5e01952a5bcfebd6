lmsmith_tests(engine USES engine)
add_subdirectory(llmc)
