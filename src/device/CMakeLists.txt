add_sources(tpload_core
  cast.cpp copy.cpp host_device.cpp host_memory.cpp worker_pool.cpp)
