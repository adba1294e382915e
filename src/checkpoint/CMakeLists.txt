add_sources(tpload_core
  bind.cpp canonical.cpp checkpoint.cpp copies.cpp join.cpp layout.cpp layout_tensor.cpp
  overlay.cpp quantization.cpp relayout.cpp rule_finder.cpp)
