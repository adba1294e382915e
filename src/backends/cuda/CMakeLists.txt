# libtpload_cuda.so, the GPU path. It links NCCL and a static CUDA runtime, and no LibTorch.

macro(build_without_gpu reason)
  if(TPLOAD_WITH_CUDA AND NOT TPLOAD_WITH_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "TPLOAD_WITH_CUDA is ${TPLOAD_WITH_CUDA}, but ${reason}; to do without "
                        "GPUs, pass -DTPLOAD_WITH_CUDA=OFF, which pip takes in CMAKE_ARGS")
  elseif(SKBUILD AND TPLOAD_WITH_CUDA)
    message(WARNING "tpload: this wheel is CPU-only: ${reason}")
  else()
    message(STATUS "tpload: this build is CPU-only: ${reason}")
  endif()
  return()
endmacro()

if(NOT TPLOAD_WITH_CUDA)
  build_without_gpu("TPLOAD_WITH_CUDA is OFF")
endif()

# NVIDIA's wheels, which pyproject.toml asks for.
if(portable_wheel)
  find_python_folder(cuda_wheel nvidia.cu13)
  find_python_folder(nccl_wheel nvidia.nccl)
endif()

find_program(TPLOAD_NVCC nvcc
             HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH ${cuda_wheel}
             PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(cuda_wheel AND TPLOAD_NVCC STREQUAL "${cuda_wheel}/bin/nvcc")
  # FindCUDAToolkit looks for a libcudart.so, and a wheel holds no links.
  set(CUDA_CUDART ${cuda_wheel}/lib/libcudart.so.13 CACHE FILEPATH "")
endif()
if(TPLOAD_NVCC)
  set(CUDAToolkit_NVCC_EXECUTABLE ${TPLOAD_NVCC} CACHE FILEPATH "")
  cmake_path(GET TPLOAD_NVCC PARENT_PATH CUDAToolkit_BIN_DIR)
  find_package(CUDAToolkit 12.5 QUIET)
endif()
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cudart_static)
  build_without_gpu("no CUDA toolkit of 12.5 or later was found (set CUDAToolkit_ROOT)")
endif()

# One process must never hold two NCCLs, so a wheel's own is the only choice.
cmake_path(SET wheel NORMALIZE "${LibTorch_LIBRARY_DIR}/../../nvidia/nccl")
if(TPLOAD_WITH_TORCH AND EXISTS ${wheel})
  set(prefixes ${wheel} NO_DEFAULT_PATH)
else()
  set(prefixes ${LibTorch_LIBRARY_DIR} ${NCCL_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME} ${nccl_wheel}
               ${CUDAToolkit_LIBRARY_DIR}/..)
endif()
find_path(TPLOAD_NCCL_INCLUDE_DIR nccl.h HINTS ${prefixes} PATH_SUFFIXES include)
find_library(TPLOAD_NCCL_LIBRARY libnccl.so.2 HINTS ${prefixes} PATH_SUFFIXES lib lib64)
if(NOT TPLOAD_NCCL_INCLUDE_DIR)
  build_without_gpu("nccl.h was not found (set NCCL_ROOT)")
endif()

# All but the kernel's launch. The tests link these same objects to a stand-in.
add_library(tpload_cuda_objects OBJECT EXCLUDE_FROM_ALL
  cuda_copier.cpp cuda_device.cpp cuda_gpu_runtime.cpp gpu_memory.cpp handles.cpp
  nccl/communicator.cpp nccl/groups.cpp nccl/nccl_thread.cpp nccl/nccl_transport.cpp)
set_target_properties(tpload_cuda_objects PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(tpload_cuda_objects SYSTEM PUBLIC
  ${TPLOAD_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tpload_cuda_objects PUBLIC tpload_core)

set(nvcc ${TPLOAD_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20)
execute_process(COMMAND ${nvcc} -E -x cu /dev/null RESULT_VARIABLE nvcc_fails OUTPUT_QUIET ERROR_QUIET)
if(TPLOAD_WITH_TORCH AND NOT EXISTS ${LibTorch_LIBRARY_DIR}/libtorch_cuda.so)
  build_without_gpu("this LibTorch was built without CUDA (install a CUDA build of torch)")
elseif(NOT TPLOAD_NCCL_LIBRARY)
  build_without_gpu("libnccl.so.2 was not found (set NCCL_ROOT)")
elseif(nvcc_fails)
  build_without_gpu("${TPLOAD_NVCC} does not work with ${CMAKE_CXX_COMPILER} (set CXX to an older one)")
endif()

# Machine code for each generation that this toolkit knows, and PTX for later ones. CMake's own
# support for CUDA takes C++20 only from 3.25.2.
execute_process(COMMAND ${TPLOAD_NVCC} --list-gpu-code OUTPUT_VARIABLE known_gpus)
string(REGEX MATCHALL "sm_([89]|1[0-9])0" gpus "${known_gpus}")
list(JOIN gpus , gpus)
add_custom_command(OUTPUT copy_launch.o
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${nvcc} -O2 --expt-relaxed-constexpr -lineinfo
          -Xcompiler -fPIC --gpu-architecture=compute_80 --gpu-code=${gpus},compute_80
          -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
          -MD -MF copy_launch.d -c ${CMAKE_CURRENT_SOURCE_DIR}/copy_launch.cu -o copy_launch.o
  DEPENDS copy_launch.cu DEPFILE copy_launch.d VERBATIM)

add_library(tpload_cuda SHARED ${CMAKE_CURRENT_BINARY_DIR}/copy_launch.o)
set_target_properties(tpload_cuda PROPERTIES BUILD_RPATH "$ORIGIN" LINKER_LANGUAGE CXX)
target_link_libraries(tpload_cuda PRIVATE
  tpload_cuda_objects ${TPLOAD_NCCL_LIBRARY} CUDA::cudart_static)
# RPATH here, since RUNPATH would yield to another NCCL in LD_LIBRARY_PATH.
target_link_options(tpload_cuda PRIVATE
  LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags)
message(STATUS "tpload: GPU path with CUDA ${CUDAToolkit_VERSION} and ${TPLOAD_NCCL_LIBRARY}")
