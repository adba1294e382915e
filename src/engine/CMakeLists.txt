add_sources(tpload_core
  engine.cpp landing.cpp reader.cpp)
