add_sources(tpload_core
  output_folder.cpp
  save.cpp
)
