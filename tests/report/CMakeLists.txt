lmsmith_tests(report USES report)
