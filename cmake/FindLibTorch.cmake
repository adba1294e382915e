# Finds LibTorch without TorchConfig.cmake, which is slow and demands a working nvcc.
#
# Looks under LibTorch_ROOT and CMAKE_PREFIX_PATH (a libtorch zip, a conda prefix, or a wheel's
# torch folder), then in the torch wheel of Python_EXECUTABLE or python3.
#
# Sets LibTorch_FOUND, LibTorch_VERSION, LibTorch_INCLUDE_DIR and LibTorch_LIBRARY_DIR, and defines
# LibTorch::LibTorch.

function(_libtorch_find_wheel result)
  set(python "${Python_EXECUTABLE}")
  if(NOT python)
    set(python python3)
  endif()
  # find_spec does not import torch, which would take seconds.
  execute_process(
    COMMAND "${python}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

function(_libtorch_read_version result)
  foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(EXISTS "${LibTorch_INCLUDE_DIR}/${header}")
      file(STRINGS "${LibTorch_INCLUDE_DIR}/${header}" parts
           REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+$")
      if(parts)
        list(TRANSFORM parts REPLACE "^.* " "")
        list(JOIN parts . version)
        set(${result} "${version}" PARENT_SCOPE)
        return()
      endif()
    endif()
  endforeach()
endfunction()

# The system's folders come last: a distribution's LibTorch is usually too old.
find_library(LibTorch_LIBRARY torch PATH_SUFFIXES lib
             NO_SYSTEM_ENVIRONMENT_PATH NO_CMAKE_SYSTEM_PATH)
if(NOT LibTorch_LIBRARY)
  _libtorch_find_wheel(_libtorch_wheel)
  find_library(LibTorch_LIBRARY torch HINTS ${_libtorch_wheel} PATH_SUFFIXES lib)
endif()
mark_as_advanced(LibTorch_LIBRARY)

if(LibTorch_LIBRARY)
  cmake_path(GET LibTorch_LIBRARY PARENT_PATH LibTorch_LIBRARY_DIR)
  cmake_path(GET LibTorch_LIBRARY_DIR PARENT_PATH _libtorch_prefix)
  if(NOT EXISTS "${_libtorch_prefix}/include/ATen/ATen.h")
    # conda's torch package only links to the libraries; they and the headers are in its prefix.
    file(REAL_PATH "${LibTorch_LIBRARY}" _libtorch_real)
    cmake_path(GET _libtorch_real PARENT_PATH LibTorch_LIBRARY_DIR)
    cmake_path(GET LibTorch_LIBRARY_DIR PARENT_PATH _libtorch_prefix)
  endif()
  if(EXISTS "${_libtorch_prefix}/include/ATen/ATen.h")
    set(LibTorch_INCLUDE_DIR "${_libtorch_prefix}/include")
    _libtorch_read_version(LibTorch_VERSION)
  endif()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
    "Pass -DPython_EXECUTABLE=<a python that has torch> or -DLibTorch_ROOT=<a libtorch folder>.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_compile_features(LibTorch::LibTorch INTERFACE cxx_std_20)
  target_include_directories(LibTorch::LibTorch SYSTEM INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  # No symbol of libtorch.so is ever used, but loading it is what registers the CUDA kernels.
  # libstdc++ comes first, since torch 2.11 exports a std::filesystem::remove_all that crashes.
  target_link_libraries(LibTorch::LibTorch INTERFACE
    -Wl,--push-state,--no-as-needed,-lstdc++ "${LibTorch_LIBRARY}" -Wl,--pop-state
    "${LibTorch_LIBRARY_DIR}/libtorch_cpu.so" "${LibTorch_LIBRARY_DIR}/libc10.so")
endif()
