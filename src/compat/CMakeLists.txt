file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lmsmith_component(compat USES train SOURCES ${sources})
