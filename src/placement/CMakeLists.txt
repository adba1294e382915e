add_sources(tpload_core
  device_map.cpp division.cpp dtype_policy.cpp fit.cpp homes.cpp module_tree.cpp pipeline_map.cpp
  placement.cpp process_map.cpp slicing.cpp)
