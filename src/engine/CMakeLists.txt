if(NOT TARGET lmsmith_backends OR NOT TARGET lmsmith_data OR NOT TARGET lmsmith_formats OR NOT TARGET lmsmith_optim)
  return()
endif()
lmsmith_room(engine USES core ops models optim tokenizer data formats backends)
