find_package(Threads REQUIRED)

lmsmith_component(platform USES core)
target_link_libraries(lmsmith_platform PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
