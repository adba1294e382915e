add_sources(tpload_core
  chunks.cpp dealer.cpp exchange_gain.cpp plan.cpp portions.cpp reader_choice.cpp relay.cpp
  request.cpp rounds.cpp)
