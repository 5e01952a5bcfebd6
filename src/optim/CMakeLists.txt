lmsmith_component(optim USES runtime)
