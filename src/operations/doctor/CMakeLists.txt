add_sources(tpload_core
  examine.cpp exchange_speed.cpp oddities.cpp read_speed.cpp)
