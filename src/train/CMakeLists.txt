find_package(tomlplusplus 3.1 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lmsmith_component(train USES formats infer optim SOURCES ${sources})
# Only its headers are used, so that the program does not depend on its shared library.
target_include_directories(lmsmith_train SYSTEM PRIVATE
                           $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
set_source_files_properties(config/config_file.cpp PROPERTIES COMPILE_OPTIONS -O0) # it runs once, and is slow to optimise
