add_executable(unit_tests
  core/bulk_json_test.cpp core/byte_size_test.cpp core/text_test.cpp core/view_test.cpp
  device/cast_test.cpp device/host_memory_test.cpp
  formats/parser_test.cpp formats/read_back_test.cpp formats/safetensors_header_test.cpp
  model/architecture_file_test.cpp
  checkpoint/layout_test.cpp checkpoint/quantization_test.cpp
  placement/device_map_test.cpp placement/division_test.cpp placement/dtype_policy_test.cpp
  schedule/planner_test.cpp
  job/job_test.cpp
  pipeline/option_values_test.cpp pipeline/threads_test.cpp
  operations/forecast_test.cpp operations/output_folder_test.cpp operations/reshard_test.cpp)
target_link_libraries(unit_tests PRIVATE tpload_core simdjson::simdjson GTest::gmock GTest::gtest_main)

if(TPLOAD_SANITIZE)
  # In parts, to use every core. The test of 1,024 ranks would take minutes here, and the small meshes
  # run the same code.
  foreach(part RANGE 3)
    add_test(NAME unit_${part} COMMAND unit_tests --gtest_filter=-*1024Ranks)
    set_tests_properties(unit_${part} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${part}")
  endforeach()
else()
  add_test(NAME unit COMMAND unit_tests)
  set_tests_properties(unit PROPERTIES TIMEOUT 600)
  # Optimising these would take longer than running them, except for the simulation of 1,024 ranks.
  target_compile_options(unit_tests PRIVATE -O0)
  set_source_files_properties(schedule/planner_test.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
