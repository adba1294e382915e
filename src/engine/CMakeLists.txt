add_sources(tpload_core
  engine.cpp factor_cache.cpp gathering.cpp landing.cpp products.cpp reader.cpp)
