lmsmith_component(passes USES ops)
