# The command links neither LibTorch, MPI nor CUDA, so that it starts at once on a login node.
add_executable(tpload_command command.cpp)
set_target_properties(tpload_command PROPERTIES OUTPUT_NAME tpload UNITY_BUILD_MODE GROUP)
target_link_libraries(tpload_command PRIVATE tpload_core CLI11::CLI11)
target_compile_definitions(tpload_command PRIVATE TPLOAD_BUILDS_TORCH="${LibTorch_VERSION}")
add_sources(tpload_command
  console.cpp
  doctor.cpp
  followed_torch.cpp
  heap.cpp
  inspect.cpp
  load.cpp
  main.cpp
  plan.cpp
  reporting.cpp
  reshard.cpp
  settings.cpp
  verify.cpp
  watchdog.cpp
)
