file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lmsmith_component(models USES ops io SOURCES ${sources})
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP UnifiedSource_models) # its folders are small

# Each folder NAME is a family, and defines `Family NAME_family()`.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
list(TRANSFORM families REPLACE "(.*)/.*" "\\1_family()")
list(REMOVE_DUPLICATES families)
list(JOIN families "," families)
target_compile_definitions(lmsmith_models PRIVATE "LMSMITH_FAMILIES=${families}")
