# Everything that needs neither MPI, CUDA nor LibTorch.
add_library(tpload_core SHARED)
set_target_properties(tpload_core PROPERTIES UNITY_BUILD_MODE GROUP BUILD_RPATH "$ORIGIN")
target_include_directories(tpload_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(tpload_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(tpload_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads
                                  PRIVATE ${CMAKE_DL_LIBS})

# Under CMAKE_UNITY_BUILD, each part is compiled as one file.
function(add_part part)
  list(TRANSFORM ARGN PREPEND ${part}/ OUTPUT_VARIABLE sources)
  target_sources(tpload_core PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${part})
endfunction()

add_part(core arithmetic.cpp box.cpp byte_size.cpp dtype.cpp json.cpp text.cpp view.cpp wire.cpp)
add_part(device cast.cpp copy.cpp host_device.cpp host_memory.cpp worker_pool.cpp)

# Casts follow the torch that we are built against, and its rounding from fp64 has changed.
if(LibTorch_VERSION AND LibTorch_VERSION VERSION_LESS 2.14)
  target_compile_definitions(tpload_core PRIVATE TPLOAD_FP64_ROUNDS_ONCE=false)
else()
  target_compile_definitions(tpload_core PRIVATE TPLOAD_FP64_ROUNDS_ONCE=true)
endif()

if(TPLOAD_WITH_MPI)
  add_subdirectory(transport/mpi)
endif()
add_subdirectory(device/cuda)
