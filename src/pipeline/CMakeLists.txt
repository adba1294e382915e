add_sources(tpload_core
  agreement.cpp opened.cpp option_table.cpp output_path.cpp pipeline.cpp settings.cpp
  check/digest.cpp check/held_bands.cpp check/load_check.cpp check/tensor_digests.cpp
  fitting/adapting.cpp fitting/fitting.cpp fitting/matching.cpp fitting/model_layout.cpp
  fitting/slot.cpp fitting/stored_names.cpp fitting/wishes.cpp
  hardware/free_memory.cpp hardware/gpu_link.cpp hardware/hardware.cpp
  live/guards.cpp live/inventory.cpp
  move/band_stream.cpp move/gpu_tap.cpp move/mover.cpp move/offload.cpp move/passes.cpp
  report/report.cpp report/trace.cpp)
