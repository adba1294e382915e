# libtpload_cuda.so, the GPU path. It is plain C++ with no kernels of its own, so nvcc never runs.

macro(build_without_gpu reason)
  if(TPLOAD_WITH_CUDA AND NOT TPLOAD_WITH_CUDA STREQUAL AUTO AND TPLOAD_WITH_TORCH)
    message(FATAL_ERROR "TPLOAD_WITH_CUDA is ${TPLOAD_WITH_CUDA}, but ${reason}")
  endif()
  message(STATUS "tpload: this build is CPU-only: ${reason}")
  return()
endmacro()

if(NOT TPLOAD_WITH_CUDA)
  build_without_gpu("TPLOAD_WITH_CUDA is OFF")
endif()

# Wheels lack the crt/ headers, so CUDA's headers always come from a toolkit.
find_program(TPLOAD_NVCC nvcc NO_CACHE)
cmake_path(REPLACE_FILENAME TPLOAD_NVCC .. OUTPUT_VARIABLE nvcc_prefix)
set(toolkit_hints ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH}
                  ${nvcc_prefix})
set(toolkit_target targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
find_path(TPLOAD_CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${toolkit_hints} PATHS /usr/local/cuda
          PATH_SUFFIXES include ${toolkit_target}/include targets/sbsa-linux/include)
if(NOT EXISTS ${TPLOAD_CUDA_INCLUDE_DIR}/cuda_runtime_api.h)
  build_without_gpu("no CUDA toolkit was found (set CUDAToolkit_ROOT)")
endif()
file(STRINGS ${TPLOAD_CUDA_INCLUDE_DIR}/cuda_runtime_api.h cuda_major
     REGEX "^#define CUDART_VERSION +[0-9]+")
string(REGEX REPLACE "^.* ([0-9]+)[0-9][0-9][0-9].*$" "\\1" cuda_major "${cuda_major}")
cmake_path(GET TPLOAD_CUDA_INCLUDE_DIR PARENT_PATH toolkit)

# One process must never hold two NCCLs or two CUDA runtimes, so a wheel's own are the only choice.
cmake_path(SET wheels NORMALIZE "${LibTorch_LIBRARY_DIR}/../../nvidia")
if(TPLOAD_WITH_TORCH AND EXISTS ${wheels}/nccl)
  set(prefixes ${wheels}/nccl ${wheels}/cu${cuda_major} ${wheels}/cuda_runtime NO_DEFAULT_PATH)
else()
  set(prefixes ${LibTorch_LIBRARY_DIR} ${NCCL_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME} ${toolkit})
endif()
find_path(TPLOAD_NCCL_INCLUDE_DIR nccl.h HINTS ${prefixes} PATH_SUFFIXES include)
find_library(TPLOAD_NCCL_LIBRARY libnccl.so.2 HINTS ${prefixes} PATH_SUFFIXES lib lib64)
find_library(TPLOAD_CUDART_LIBRARY libcudart.so.${cuda_major} HINTS ${prefixes}
             PATH_SUFFIXES lib lib64)
if(NOT TPLOAD_NCCL_INCLUDE_DIR)
  build_without_gpu("nccl.h was not found (set NCCL_ROOT)")
endif()

# All but the file that uses LibTorch. The tests link these same objects to a stand-in.
add_library(tpload_cuda_objects OBJECT EXCLUDE_FROM_ALL
  cuda_device.cpp cuda_gpu_runtime.cpp gpu_copies.cpp gpu_memory.cpp handles.cpp
  ../../transport/nccl/communicator.cpp ../../transport/nccl/nccl_thread.cpp
  ../../transport/nccl/nccl_transport.cpp)
target_include_directories(tpload_cuda_objects SYSTEM PUBLIC
  ${TPLOAD_NCCL_INCLUDE_DIR} ${TPLOAD_CUDA_INCLUDE_DIR})
target_link_libraries(tpload_cuda_objects PUBLIC tpload_core)

if(NOT TPLOAD_WITH_TORCH)
  build_without_gpu("TPLOAD_WITH_TORCH is OFF")
elseif(NOT TARGET LibTorch::CUDA)
  build_without_gpu("this LibTorch was built without CUDA (install a CUDA build of torch)")
elseif(NOT TPLOAD_NCCL_LIBRARY)
  build_without_gpu("libnccl.so.2 was not found (set NCCL_ROOT)")
elseif(NOT TPLOAD_CUDART_LIBRARY)
  build_without_gpu("torch does not use CUDA ${cuda_major}, as ${toolkit} does (set CUDAToolkit_ROOT)")
endif()

add_library(tpload_cuda SHARED torch_tensor_ops.cpp)
set_target_properties(tpload_cuda PROPERTIES BUILD_RPATH "$ORIGIN")
target_link_libraries(tpload_cuda PRIVATE
  tpload_cuda_objects LibTorch::CUDA ${TPLOAD_NCCL_LIBRARY} ${TPLOAD_CUDART_LIBRARY})
target_link_options(tpload_cuda PRIVATE LINKER:--no-undefined)
message(STATUS "tpload: GPU path with ${TPLOAD_CUDART_LIBRARY} and ${TPLOAD_NCCL_LIBRARY}")
