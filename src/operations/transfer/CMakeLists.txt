add_sources(tpload_core
  offers.cpp terms.cpp transfer.cpp)
