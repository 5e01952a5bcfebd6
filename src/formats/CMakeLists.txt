lmsmith_component(formats USES models runtime tokenizer hub)
find_package(LibArchive REQUIRED)
target_link_libraries(lmsmith_formats PRIVATE LibArchive::LibArchive)
