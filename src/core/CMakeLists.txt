add_sources(tpload_core
  address.cpp arithmetic.cpp box.cpp bulk_json.cpp byte_size.cpp dtype.cpp grid.cpp json.cpp json_text.cpp
  leak.cpp plugin.cpp python_regex.cpp row_shuffle.cpp text.cpp timeline.cpp view.cpp wire.cpp
  worker_pool.cpp)
