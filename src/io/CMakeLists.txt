add_sources(tpload_core
  access.cpp
  drafts.cpp
  file.cpp
  output_file.cpp
  source_files.cpp
  storage.cpp
)
