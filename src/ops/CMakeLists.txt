file(GLOB sources CONFIGURE_DEPENDS *.cpp passes/*.cpp)
lmsmith_room(ops USES core SOURCES ${sources})
# A fused multiply-add would change the bytes that SR4 gives.
set_property(SOURCE sr4.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off -fno-math-errno)
