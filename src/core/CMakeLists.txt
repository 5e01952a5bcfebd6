find_package(fmt 9 REQUIRED)
find_path(LMSMITH_XXHASH_INCLUDE xxhash.h REQUIRED) # Debian: libxxhash-dev

lmsmith_component(core)
target_link_libraries(lmsmith_core PUBLIC fmt::fmt)
target_include_directories(lmsmith_core SYSTEM PRIVATE ${LMSMITH_XXHASH_INCLUDE})
