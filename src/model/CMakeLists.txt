add_sources(tpload_core
  architecture.cpp config.cpp expression.cpp layout_spec.cpp model.cpp names.cpp sizes.cpp
  split.cpp)
