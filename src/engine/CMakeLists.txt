find_package(tomlplusplus 3.1 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lmsmith_room(engine USES core ops models optim tokenizer data formats backends dist SOURCES ${sources})
target_include_directories(lmsmith_engine PUBLIC ${PROJECT_SOURCE_DIR}/include)
# Only its headers are used, so that the program does not depend on its shared library.
target_include_directories(lmsmith_engine SYSTEM PRIVATE
                           $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
set_source_files_properties(config_file.cpp PROPERTIES COMPILE_OPTIONS -O0) # it runs once, and is slow to optimise
