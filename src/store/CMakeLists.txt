add_sources(tpload_core
  hub_home.cpp memory_file.cpp source_files.cpp storage.cpp store.cpp usual_names.cpp
  local/access.cpp local/drafts.cpp local/local_store.cpp local/open_file_limit.cpp
  local/output_file.cpp)
