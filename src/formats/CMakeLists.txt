lmsmith_room(formats USES models runtime tokenizer hub)
find_library(LMSMITH_ZLIB NAMES libz.a z REQUIRED)
target_link_libraries(lmsmith_formats PRIVATE ${LMSMITH_ZLIB})
