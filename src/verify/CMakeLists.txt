add_sources(tpload_core
  checked_load.cpp
)
