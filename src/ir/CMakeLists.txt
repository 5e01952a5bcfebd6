lmsmith_room(ir USES platform)
