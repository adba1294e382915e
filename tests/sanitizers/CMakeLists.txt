if(TPLOAD_SANITIZE STREQUAL thread)
  add_executable(threads_tests ../unit/pipeline/threads_test.cpp)
  target_link_libraries(threads_tests PRIVATE tpload_core GTest::gmock GTest::gtest_main)
  add_test(NAME threads COMMAND threads_tests)
  return()
endif()

add_subdirectory(../unit unit)

# Each fuzzer, and how many damaged copies of each seed it gets.
set(names safetensors pickle torch_save json)
set(copies 300 200 200 8)
add_library(replay OBJECT ../fuzz/replay.cpp)
foreach(name count IN ZIP_LISTS names copies)
  add_executable(replay_${name} ../fuzz/${name}_fuzzer.cpp)
  target_link_libraries(replay_${name} PRIVATE replay tpload_core)
  add_test(NAME replay_${name} COMMAND replay_${name} ${PROJECT_BINARY_DIR}/seeds/${name} ${count})
endforeach()
