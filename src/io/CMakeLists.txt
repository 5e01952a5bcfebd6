find_package(nlohmann_json 3.11 REQUIRED)

lmsmith_room(io USES platform)
target_link_libraries(lmsmith_io PUBLIC nlohmann_json::nlohmann_json)
