add_sources(tpload_core
  config_only.cpp estimate.cpp forecast.cpp plan_json.cpp traffic.cpp)
