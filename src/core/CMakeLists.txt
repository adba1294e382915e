add_sources(tpload_core
  arithmetic.cpp box.cpp bulk_json.cpp byte_size.cpp dtype.cpp json.cpp json_text.cpp
  row_shuffle.cpp text.cpp timeline.cpp view.cpp wire.cpp)
