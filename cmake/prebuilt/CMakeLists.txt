# What pip builds when TPLOAD_BUILD_DIR names a configured build: it brings that one up to date and
# installs from it, so that nothing is compiled twice.
cmake_minimum_required(VERSION 3.22)
project(tpload_prebuilt LANGUAGES NONE)

file(REAL_PATH "$ENV{TPLOAD_BUILD_DIR}" build BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/../..)
if(NOT EXISTS ${build}/CMakeCache.txt)
  message(FATAL_ERROR "TPLOAD_BUILD_DIR names ${build}, which is no configured build; run "
                      "launch/setup.sh, or unset it")
endif()

# The CMake that configured it, which may not be the one that pip found.
load_cache(${build} READ_WITH_PREFIX its_ CMAKE_COMMAND)
cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
if("$ENV{CMAKE_BUILD_PARALLEL_LEVEL}")
  set(jobs $ENV{CMAKE_BUILD_PARALLEL_LEVEL})
endif()
add_custom_target(tpload_wheel_parts
  COMMAND ${its_CMAKE_COMMAND} --build ${build} --target tpload_wheel_parts --parallel ${jobs}
  USES_TERMINAL VERBATIM)

install(CODE "set(build [[${build}]])" ALL_COMPONENTS)
install(SCRIPT ${build}/cmake_install.cmake ALL_COMPONENTS)
install(CODE [[
  file(GLOB extension "${CMAKE_INSTALL_PREFIX}/_native.*")
  if(NOT extension)
    message(FATAL_ERROR "${build} has no Python extension; install nanobind and Python's headers "
                        "(python3-dev), and configure it again")
  endif()
]] COMPONENT python)
