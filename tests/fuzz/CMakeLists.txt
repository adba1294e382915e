add_part_of_core(parsers core/ store/ formats/ model/ placement/device_map)

foreach(name safetensors pickle torch_save json)
  add_executable(fuzz_${name} ${name}_fuzzer.cpp)
  target_link_libraries(fuzz_${name} PRIVATE parsers)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
