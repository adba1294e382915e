add_sources(tpload_core
  compare_checkpoints.cpp comparison.cpp value_scan.cpp values.cpp verify.cpp)
