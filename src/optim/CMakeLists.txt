lmsmith_room(optim USES ops)
