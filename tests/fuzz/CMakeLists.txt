add_part_of_core(parsers core/ store/ formats/ model/ checkpoint/ job/ device/cast device/copy
                 placement/device_map pipeline/live/inventory)

foreach(name safetensors pickle torch_save json settings folder offers remote)
  add_executable(fuzz_${name} ${name}_fuzzer.cpp)
  target_link_libraries(fuzz_${name} PRIVATE parsers)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()

# A script takes the place of client.cpp, so nothing here can open a socket.
find_package(CURL QUIET)
find_package(pugixml QUIET)
if(CURL_FOUND AND pugixml_FOUND)
  file(GLOB_RECURSE stores CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/http/*.cpp)
  list(FILTER stores EXCLUDE REGEX "/client\\.cpp$")
  add_library(scripted_stores OBJECT ${stores} scripted_client.cpp)
  set_target_properties(scripted_stores PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(scripted_stores PUBLIC parsers CURL::libcurl pugixml::pugixml)
  target_link_libraries(fuzz_remote PRIVATE scripted_stores)
endif()
