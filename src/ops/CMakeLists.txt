file(GLOB sources CONFIGURE_DEPENDS *.cpp passes/*.cpp)
lmsmith_room(ops USES core SOURCES ${sources})
