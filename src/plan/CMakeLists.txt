add_sources(tpload_core
  chunks.cpp
  plan.cpp
  reader_choice.cpp
  request.cpp
  rounds.cpp
)
