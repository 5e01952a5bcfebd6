lmsmith_room(passes USES ops)
