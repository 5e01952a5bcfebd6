if(LMSMITH_CURL_INCLUDE)
  lmsmith_tests(hub USES hub tokenizer)
endif()
