if(NOT TARGET lmsmith_tokenizer)
  return()
endif()
lmsmith_room(formats USES models tokenizer hub)
