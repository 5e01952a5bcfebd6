find_package(Threads REQUIRED)

lmsmith_room(platform USES core)
target_link_libraries(lmsmith_platform PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
