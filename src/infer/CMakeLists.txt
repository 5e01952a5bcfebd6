lmsmith_component(infer USES backends data models tokenizer)
