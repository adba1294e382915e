add_sources(tpload_core
  load.cpp)
