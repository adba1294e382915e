if(NOT TARGET tpload)
  return()
endif()

# Optimising these would take longer than running them.
add_compile_options(-O0)

add_executable(api_tests api_test.cpp)
target_link_libraries(api_tests PRIVATE tpload tpload_mpi_test_main)
add_mpi_test(api api_tests 3)

add_executable(door door.cpp)
target_link_libraries(door PRIVATE tpload)

if(TARGET tpload_cuda_objects)
  add_executable(api_stand_in_tests stand_in_test.cpp)
  target_link_libraries(api_stand_in_tests PRIVATE tpload_mpi_test_main)
  add_mpi_test(api_stand_in api_stand_in_tests 3)
  set_property(TEST api_stand_in APPEND PROPERTY ENVIRONMENT
    "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/stand_in" "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5"
    "TPLOAD_STAND_IN_GPUS=8")
endif()

# tests/e2e runs these. Linting the smallest of them would cost a parse of LibTorch's headers.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples examples)
set_target_properties(example_load PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
