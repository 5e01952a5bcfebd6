lmsmith_room(optim USES runtime)
