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
add_part(io access.cpp file.cpp output_file.cpp source_files.cpp storage.cpp)
add_part(device cast.cpp copy.cpp host_device.cpp host_memory.cpp worker_pool.cpp)
add_part(formats
  catalog.cpp indexed.cpp manifest.cpp open_catalog.cpp pickle.cpp rank_files.cpp safetensors.cpp
  saved.cpp state_dict.cpp torch_save.cpp weight_files.cpp weight_sets.cpp zip.cpp)
add_part(model architecture.cpp config.cpp expression.cpp model.cpp names.cpp split.cpp)
add_part(checkpoint bind.cpp checkpoint.cpp join.cpp)
add_part(placement dtype_policy.cpp placement.cpp slicing.cpp)
add_part(plan chunks.cpp plan.cpp request.cpp)
add_part(engine engine.cpp reader.cpp timeline.cpp)
add_part(job job.cpp job_storage.cpp launcher.cpp runtimes.cpp watch.cpp)
add_part(load
  agreement.cpp hardware.cpp inspection.cpp loader.cpp mover.cpp option_table.cpp report.cpp)
add_part(save output_folder.cpp save.cpp)

include(EmbedArchitectures)
embed_architectures(${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp gpt2 llama)
target_sources(tpload_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp)
target_compile_definitions(tpload_core PUBLIC TPLOAD_VERSION="${PROJECT_VERSION}")

# Casts follow the torch that we are built against, and its rounding from fp64 has changed.
if(LibTorch_VERSION AND LibTorch_VERSION VERSION_LESS 2.16)
  target_compile_definitions(tpload_core PRIVATE TPLOAD_FP64_ROUNDS_ONCE=false)
else()
  target_compile_definitions(tpload_core PRIVATE TPLOAD_FP64_ROUNDS_ONCE=true)
endif()

if(TPLOAD_WITH_MPI)
  add_subdirectory(transport/mpi)
endif()
add_subdirectory(device/cuda)

# The command links neither LibTorch, MPI nor CUDA, so that it starts at once on a login node.
add_executable(tpload_command cli/command.cpp)
set(command_sources cli/console.cpp cli/inspect.cpp cli/load.cpp cli/main.cpp cli/settings.cpp cli/table.cpp)
target_sources(tpload_command PRIVATE ${command_sources})
set_source_files_properties(${command_sources} PROPERTIES UNITY_GROUP cli)
set_target_properties(tpload_command PROPERTIES OUTPUT_NAME tpload UNITY_BUILD_MODE GROUP)
target_link_libraries(tpload_command PRIVATE tpload_core CLI11::CLI11)

if(TPLOAD_WITH_TORCH AND TPLOAD_WITH_MPI)
  add_library(tpload SHARED api/tpload.cpp)
  add_library(tpload::tpload ALIAS tpload)
  target_link_libraries(tpload PUBLIC tpload_core LibTorch::LibTorch MPI::MPI_CXX PRIVATE tpload_mpi)
endif()
