add_sources(tpload_core
  cpus.cpp memory_limits.cpp)
