lmsmith_room(runtime USES io passes)
