lmsmith_component(ir USES platform)
