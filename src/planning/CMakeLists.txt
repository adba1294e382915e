add_sources(tpload_core
  ../load/free_memory.cpp
  ../load/offload.cpp
  ../load/passes.cpp
  config_only.cpp
  forecast.cpp
  load_plan.cpp
)
