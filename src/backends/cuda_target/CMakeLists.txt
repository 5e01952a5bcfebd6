lmsmith_room(cuda_target USES runtime)
