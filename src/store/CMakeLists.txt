add_sources(tpload_core
  source_files.cpp storage.cpp store.cpp
  local/access.cpp local/drafts.cpp local/local_store.cpp local/open_file_limit.cpp
  local/output_file.cpp)
