# The options' defaults in a build that pip starts.
#
# One that sees a torch has no isolation, and is for this machine: it takes that torch's NCCL and
# this machine's toolkit, as any other build does. One that sees none makes a `portable_wheel`.
find_python_folder(torch_folder torch)
if(NOT torch_folder)
  set(TPLOAD_WITH_TORCH OFF CACHE BOOL "")
endif()
set(TPLOAD_WITH_PYTHON ON CACHE BOOL "")

if(DEFINED TPLOAD_WITH_TORCH AND NOT TPLOAD_WITH_TORCH)
  set(portable_wheel ON)
  # pip shows no warning of a build that succeeds.
  set(TPLOAD_WITH_CUDA ON CACHE STRING "")
  set(TPLOAD_WITH_HTTP ON CACHE STRING "")
endif()
