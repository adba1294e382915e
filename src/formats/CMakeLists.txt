add_sources(tpload_core
  catalog.cpp checkpoint_path.cpp open_catalog.cpp same_checkpoint.cpp read_back.cpp series.cpp training_step.cpp
  weight_files.cpp weight_sets.cpp
  dcp/dcp.cpp dcp/dcp_metadata.cpp dcp/rank_metadata.cpp dcp/sliced_safetensors.cpp
  hugging_face/indexed.cpp hugging_face/weight_index.cpp
  megatron/megatron.cpp megatron/megatron_args.cpp megatron/megatron_dist.cpp
  megatron/megatron_numbering.cpp
  peft/adapter.cpp peft/lora_config.cpp
  rank_files/rank_files.cpp rank_files/rank_sets.cpp
  safetensors/safetensors.cpp
  saved/manifest.cpp saved/saved.cpp
  torch/pickle.cpp torch/state_dict.cpp torch/torch_archive.cpp
  torch/torch_pickle.cpp torch/torch_save.cpp torch/zip.cpp)
