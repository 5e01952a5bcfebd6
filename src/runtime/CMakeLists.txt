lmsmith_component(runtime USES io passes)
