lmsmith_tests(formats USES formats)
