lmsmith_tests(tokenizer USES tokenizer)
