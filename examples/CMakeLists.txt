# An outside project, as any that uses tpload:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=TPLOAD_PREFIX
cmake_minimum_required(VERSION 3.22)
project(tpload_examples LANGUAGES CXX)

if(NOT TARGET tpload::tpload)
  find_package(tpload REQUIRED)
endif()
find_package(nlohmann_json REQUIRED)

add_executable(example_load load.cpp)
target_link_libraries(example_load PRIVATE tpload::tpload)

add_executable(example_generate generate.cpp)
target_link_libraries(example_generate PRIVATE tpload::tpload nlohmann_json::nlohmann_json)

add_executable(example_transfer transfer.cpp)
target_link_libraries(example_transfer PRIVATE tpload::tpload)
