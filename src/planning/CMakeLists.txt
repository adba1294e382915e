add_sources(tpload_core
  config_only.cpp
  forecast.cpp
  load_plan.cpp
)
