# The Python package's extension. It takes nothing from torch.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  find_python_folder(nanobind_folder nanobind)
  find_package(nanobind 3.1 CONFIG QUIET HINTS ${nanobind_folder}/cmake)
endif()
if(NOT nanobind_FOUND)
  set(needs "it needs Python's headers (python3-dev) and nanobind 3.1 (pip install nanobind)")
  if(SKBUILD)
    message(FATAL_ERROR "the Python package cannot be built: ${needs}")
  endif()
  message(STATUS "tpload: no Python package: ${needs}")
  return()
endif()

# Only with its backend in a package of its own does nanobind reach the stable ABI of Python 3.10.
# That package's name becomes a macro, in which clang-tidy would take a hyphen for a minus.
nanobind_add_module(tpload_python BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
                    NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP PROTECT_STACK)
add_sources(tpload_python caller.cpp calls.cpp conversions.cpp group_peers.cpp module.cpp)
set_target_properties(tpload_python PROPERTIES OUTPUT_NAME _native UNITY_BUILD_MODE GROUP)
target_link_libraries(tpload_python PRIVATE tpload_core)
