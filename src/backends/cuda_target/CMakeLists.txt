lmsmith_room(cuda_target USES ops)
