# A library of those sources of tpload_core whose paths under src/ start with one of ARGN.
# Instrumented code is slow to build, so the fuzzers get no more than they need.
function(add_part_of_core target)
  add_library(${target} STATIC ${PROJECT_BINARY_DIR}/src/builtin.cpp)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  target_include_directories(${target} PUBLIC $<TARGET_PROPERTY:tpload_core,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:tpload_core,COMPILE_DEFINITIONS>)
  target_link_libraries(${target} PUBLIC $<TARGET_PROPERTY:tpload_core,LINK_LIBRARIES>)
  foreach(start IN LISTS ARGN)
    get_target_property(sources tpload_core SOURCES)
    list(FILTER sources INCLUDE REGEX "/src/${start}.*\\.cpp$")
    string(REGEX REPLACE "/.*" "" folder ${start})
    target_sources(${target} PRIVATE ${sources})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

if(TPLOAD_SANITIZE MATCHES fuzzer)
  add_subdirectory(fuzz)
  return()
endif()

find_package(GTest REQUIRED)
# Each unit pays for GoogleTest's headers again.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(TPLOAD_SANITIZE)
  add_subdirectory(sanitizers)
  return()
endif()

add_subdirectory(cluster)
add_subdirectory(backends/mpi)
foreach(folder unit scale faults verify api stand_in)
  add_subdirectory(${folder})
endforeach()

add_executable(bench_fill ../bench/fill.cpp)
target_link_libraries(bench_fill PRIVATE tpload_core)
