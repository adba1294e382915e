add_sources(tpload_core
  chunks.cpp exchange_gain.cpp plan.cpp reader_choice.cpp request.cpp rounds.cpp)
