add_sources(tpload_core
  inspect.cpp)
