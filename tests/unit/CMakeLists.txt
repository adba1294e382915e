add_executable(unit_tests
  bulk_json_test.cpp
  byte_size_test.cpp
  cast_test.cpp
  host_memory_test.cpp
  job_test.cpp
  output_folder_test.cpp
  parser_test.cpp
  planner_test.cpp
  read_back_test.cpp
  text_test.cpp
  threads_test.cpp
  view_test.cpp
)
target_link_libraries(unit_tests PRIVATE tpload_core simdjson::simdjson GTest::gmock GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests)
set_tests_properties(unit PROPERTIES TIMEOUT 600)

if(TPLOAD_SANITIZE)
  # That test would take minutes here, and the small meshes run the same code.
  set_tests_properties(unit PROPERTIES ENVIRONMENT GTEST_FILTER=-*1024Ranks)
else()
  # Optimising these would take longer than running them, except for the simulation of 1,024 ranks.
  target_compile_options(unit_tests PRIVATE -O0)
  set_source_files_properties(planner_test.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
