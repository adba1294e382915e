add_sources(tpload_core
  engine.cpp
  reader.cpp
  timeline.cpp
)
