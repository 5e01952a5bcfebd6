# A project of its own. It uses an installed lmsmith, or with -DLMSMITH_GIT=<URL> fetches and builds one.
cmake_minimum_required(VERSION 3.25)
project(lmsmith_example LANGUAGES CXX)

if(LMSMITH_GIT)
  include(FetchContent)
  FetchContent_Declare(lmsmith GIT_REPOSITORY ${LMSMITH_GIT} GIT_TAG HEAD)
  FetchContent_MakeAvailable(lmsmith)
else()
  find_package(lmsmith 0.1 REQUIRED)
endif()

add_executable(train_and_generate train_and_generate.cpp)
target_link_libraries(train_and_generate PRIVATE lmsmith::lmsmith)
