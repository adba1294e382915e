# The Python package's extension. Of torch, it takes only headers that stand alone.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
find_path(TPLOAD_PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${LibTorch_INCLUDE_DIR})
if(NOT Python_FOUND OR NOT TPLOAD_PYBIND11_INCLUDE_DIR)
  message(STATUS "tpload: no Python package: it needs the headers of Python and of pybind11")
  return()
endif()

Python_add_library(tpload_python MODULE WITH_SOABI)
add_sources(tpload_python caller.cpp calls.cpp conversions.cpp group_peers.cpp module.cpp)
set_target_properties(tpload_python PROPERTIES
  OUTPUT_NAME _native UNITY_BUILD_MODE GROUP CXX_VISIBILITY_PRESET hidden)
target_include_directories(tpload_python SYSTEM PRIVATE
  ${TPLOAD_PYBIND11_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR})
target_compile_definitions(tpload_python PRIVATE TPLOAD_TORCH_VERSION="${LibTorch_VERSION}")
target_link_libraries(tpload_python PRIVATE tpload_core)
