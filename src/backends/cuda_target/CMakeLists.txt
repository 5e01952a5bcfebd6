lmsmith_component(cuda_target USES runtime)
