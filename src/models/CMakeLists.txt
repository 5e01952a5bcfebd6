lmsmith_room(models USES ops)
