file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lmsmith_room(compat USES train SOURCES ${sources})
