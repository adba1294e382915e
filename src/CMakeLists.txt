# Everything that needs neither MPI, CUDA nor LibTorch.
add_library(tpload_core SHARED)
set_target_properties(tpload_core PROPERTIES UNITY_BUILD_MODE GROUP BUILD_RPATH "$ORIGIN")
target_include_directories(tpload_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(tpload_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(tpload_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads
                                  PRIVATE hwy::hwy simdjson::simdjson ZLIB::ZLIB ${CMAKE_DL_LIBS})

# Under CMAKE_UNITY_BUILD, a folder's sources are compiled as one file.
function(add_sources target)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${folder})
endfunction()

# From the ground floor up; .ci/layers.py checks that includes point only down.
foreach(part core store device system formats model checkpoint placement schedule engine job pipeline
             operations/inspect operations/plan operations/load operations/save operations/verify
             operations/doctor operations/transfer)
  add_subdirectory(${part})
endforeach()

include(EmbedConfigs)
embed_configs(${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp)
target_sources(tpload_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp)
target_compile_definitions(tpload_core PUBLIC TPLOAD_VERSION="${PROJECT_VERSION}")

if(TPLOAD_WITH_MPI)
  add_subdirectory(backends/mpi)
endif()
add_subdirectory(backends/cuda)
add_subdirectory(backends/http)

add_subdirectory(cli)

if(TPLOAD_WITH_TORCH AND TPLOAD_WITH_MPI)
  add_library(tpload SHARED api/tpload.cpp)
  add_library(tpload::tpload ALIAS tpload)
  target_link_libraries(tpload PUBLIC tpload_core LibTorch::LibTorch MPI::MPI_CXX PRIVATE tpload_mpi)
endif()

if(TPLOAD_WITH_PYTHON)
  add_subdirectory(python)
endif()

include(InstallRules)
