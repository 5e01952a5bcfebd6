lmsmith_room(tokenizer USES hub)
