# A strict stand-in for CUDA and NCCL, on which the real GPU sources run without a GPU.
# LD_LIBRARY_PATH=build/stand_in selects it. It catches misuse, and says nothing about speed.
#
#   TPLOAD_STAND_IN_GPUS     how many GPUs there are (8); CUDA_VISIBLE_DEVICES picks among them
#   TPLOAD_STAND_IN_MEMORY   the bytes of each (16 GiB)
#   TPLOAD_STAND_IN_NCCL     refuse or hang: NCCL's start fails, or never ends
#   TPLOAD_STAND_IN_LOG      a file for the lines "init RANK", "destroy RANK" and "abort RANK"
#
# Misuse prints "stand-in: misuse: ..." and ends the process with status 86.

if(NOT TARGET tpload_cuda_objects)
  return()
endif()
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
get_target_property(cuda_includes tpload_cuda_objects INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)

add_library(stand_in_driver SHARED fake_driver.cpp)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(stand_in_driver SYSTEM PRIVATE ${cuda_includes})

add_library(stand_in_objects OBJECT
  fake_cudart.cpp fake_launch.cpp fake_nccl.cpp meeting.cpp memory.cpp sockets.cpp streams.cpp)
target_link_libraries(stand_in_objects PUBLIC tpload_cuda_objects)

add_library(stand_in_cuda SHARED)
set_target_properties(stand_in_cuda PROPERTIES OUTPUT_NAME tpload_cuda)
target_link_libraries(stand_in_cuda PRIVATE stand_in_objects tpload_cuda_objects)
# Symbolic binding keeps the fakes in use where LibTorch has loaded the real libraries.
target_link_options(stand_in_cuda PRIVATE LINKER:-Bsymbolic-functions LINKER:--no-undefined)

add_executable(stand_in_tests gpu_path_test.cpp misuse_test.cpp)
target_link_libraries(stand_in_tests PRIVATE
  stand_in_objects tpload_cuda_objects GTest::gmock GTest::gtest_main)
# Optimising these would take longer than running them.
target_compile_options(stand_in_tests PRIVATE -O0)
add_test(NAME stand_in COMMAND stand_in_tests)
set_tests_properties(stand_in PROPERTIES TIMEOUT 120
  ENVIRONMENT "CUDA_VISIBLE_DEVICES=0,1,2,3;TPLOAD_STAND_IN_GPUS=8")
