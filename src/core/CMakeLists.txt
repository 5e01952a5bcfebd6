find_package(fmt 9 REQUIRED)

lmsmith_room(core)
target_link_libraries(lmsmith_core PUBLIC fmt::fmt)
