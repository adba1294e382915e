add_sources(tpload_core
  chunks.cpp
  plan.cpp
  request.cpp
  rounds.cpp
)
