add_sources(tpload_core
  architecture_view.cpp inspect.cpp)
