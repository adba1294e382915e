add_part_of_core(loading core/ io/ device/ formats/ model/ checkpoint/ placement/ plan/ engine/ job/ load/)

add_executable(sanitized_tests ../unit/threads_test.cpp)
target_link_libraries(sanitized_tests PRIVATE loading GTest::gmock GTest::gtest_main)
add_test(NAME sanitized COMMAND sanitized_tests)
if(TPLOAD_SANITIZE STREQUAL thread)
  return()
endif()

target_sources(sanitized_tests PRIVATE ../unit/parser_test.cpp ../unit/planner_test.cpp)
# Each fuzzer, and how many damaged copies of each seed it gets.
set(names safetensors pickle torch_save json)
set(copies 300 200 200 8)
add_library(replay OBJECT ../fuzz/replay.cpp)
foreach(name count IN ZIP_LISTS names copies)
  add_executable(replay_${name} ../fuzz/${name}_fuzzer.cpp)
  target_link_libraries(replay_${name} PRIVATE replay loading)
  add_test(NAME replay_${name} COMMAND replay_${name} ${PROJECT_BINARY_DIR}/seeds/${name} ${count})
endforeach()
