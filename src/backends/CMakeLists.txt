add_subdirectory(cuda_target)

file(GLOB sources CONFIGURE_DEPENDS *.cpp reference/*.cpp conformance/*.cpp)
lmsmith_room(backends USES ops models optim cuda_target SOURCES ${sources})

foreach(module cpu cuda)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${module}/CMakeLists.txt)
    add_subdirectory(${module})
  endif()
endforeach()
