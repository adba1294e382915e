# The components: `runtime` is the command and what it loads, `cpp` the C++ library with its CMake
# package, and `python` the extension, which a wheel holds beside `runtime`.
include(CMakePackageConfigHelpers)
set(package_dir lib/cmake/tpload)

# Installs a target that is to find the libraries of `folders` and, unless it is meant for other
# machines, those that it links.
function(install_with_run_path target folders)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "${folders}")
    if(NOT portable_wheel)
      set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    endif()
    install(TARGETS ${target} ${ARGN})
  endif()
endfunction()

set(mpi_folders "$ORIGIN")
set(gpu_folders "$ORIGIN")
set(http_folders "$ORIGIN")
if(portable_wheel)
  # From lib/python3.N/site-packages/tpload/lib to lib, where pip puts Open MPI, and conda NCCL too.
  set(environment_folder "$ORIGIN/../../../..")
  list(APPEND mpi_folders "${environment_folder}")
  list(APPEND http_folders "${environment_folder}")
  list(APPEND gpu_folders "$ORIGIN/../../nvidia/nccl/lib" "${environment_folder}")
  if(TARGET MPI::MPI_CXX)
    # These name the folder of this machine's MPI.
    set_target_properties(MPI::MPI_CXX PROPERTIES INTERFACE_LINK_OPTIONS "")
  endif()
elseif(TPLOAD_NCCL_LIBRARY)
  # In a wheel, the NCCL of the environment that it lands in comes before the one of the build.
  cmake_path(GET TPLOAD_NCCL_LIBRARY PARENT_PATH nccl_folder)
  if(nccl_folder MATCHES "/(nvidia/nccl/lib|torch/lib)$")
    list(APPEND gpu_folders "$ORIGIN/../../${CMAKE_MATCH_1}")
  endif()
  list(APPEND gpu_folders "${nccl_folder}")
endif()

install_with_run_path(tpload_command "$ORIGIN/../lib" DESTINATION bin COMPONENT runtime)
install_with_run_path(tpload_core "$ORIGIN" DESTINATION lib COMPONENT runtime)
install_with_run_path(tpload_mpi "${mpi_folders}" DESTINATION lib COMPONENT runtime)
install_with_run_path(tpload_cuda "${gpu_folders}" DESTINATION lib COMPONENT runtime)
install_with_run_path(tpload_http "${http_folders}" DESTINATION lib COMPONENT runtime)
install_with_run_path(tpload_python "$ORIGIN/lib" DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install_with_run_path(tpload "$ORIGIN;${LibTorch_LIBRARY_DIR}" DESTINATION lib COMPONENT cpp)

# A wheel may land on a machine that has neither, or has another version.
foreach(library hwy::hwy simdjson::simdjson)
  get_target_property(type ${library} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    install(IMPORTED_RUNTIME_ARTIFACTS ${library} LIBRARY DESTINATION lib COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endforeach()

# All that a wheel holds.
add_custom_target(tpload_wheel_parts)
foreach(target tpload_command tpload_mpi tpload_cuda tpload_http tpload_python)
  if(TARGET ${target})
    add_dependencies(tpload_wheel_parts ${target})
  endif()
endforeach()

if(TARGET tpload)
  configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/tploadConfig.cmake.in tploadConfig.cmake
                                INSTALL_DESTINATION ${package_dir})
  write_basic_package_version_file(tploadConfigVersion.cmake COMPATIBILITY SameMajorVersion)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tploadConfig.cmake
                ${CMAKE_CURRENT_BINARY_DIR}/tploadConfigVersion.cmake
                ${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake
          DESTINATION ${package_dir} COMPONENT cpp)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tpload DESTINATION include COMPONENT cpp)
endif()
