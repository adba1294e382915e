add_sources(tpload_core
  division.cpp
  dtype_policy.cpp
  placement.cpp
  slicing.cpp
)
