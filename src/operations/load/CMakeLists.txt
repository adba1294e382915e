add_sources(tpload_core
  load.cpp model_description.cpp)
