add_sources(tpload_core
  assembly.cpp bind.cpp canonical.cpp checkpoint.cpp copies.cpp join.cpp layout.cpp
  adapter_merge.cpp adapter_targets.cpp patching.cpp
  layout_tensor.cpp megatron_settings.cpp model_config.cpp overlay.cpp quantization.cpp
  quantized_modules.cpp relayout.cpp rule_finder.cpp schemes.cpp translation.cpp)
