lmsmith_room(infer USES backends data models tokenizer)
