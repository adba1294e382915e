add_sources(tpload_core
  band_writer.cpp file_plan.cpp output_folder.cpp reshard.cpp save.cpp save_weights.cpp
  saved_index.cpp side_files.cpp weight_file.cpp)
