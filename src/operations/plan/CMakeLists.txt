add_sources(tpload_core
  config_only.cpp estimate.cpp forecast.cpp load_plan.cpp plan_json.cpp traffic.cpp)
