lmsmith_room(formats USES models tokenizer hub)
