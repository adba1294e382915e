add_sources(tpload_core
  bind.cpp
  checkpoint.cpp
  join.cpp
)
