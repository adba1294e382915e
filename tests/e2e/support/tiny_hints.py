"""Settings of tiny models that have no usable default, or must agree in ways that no name tells.

Those under "" go to the config's class, before anything is shrunk.
"""

_HEAD = {"head_dim": 16}
_MAMBA = {"mamba_d_head": 32, "attn_layer_indices": [1], "mamba_d_ssm": 128}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_COMPASS = {
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    }
}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_NO_LAYER_INPUT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_DOTS = {"per_layer_config": None, "layer_types": ["indexed_attention"] * 2}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16}
_PICTURE_TOKENS = ["<image>", "<|extra_200|>", "<|image start|>", "<|image end|>"]
_PICTURES = {"vocabulary_map": {name: 100 + i for i, name in enumerate(_PICTURE_TOKENS)}}

HINTS = {
    "apertus1p5": {
        "codebook_dim": 64,
        "text_config": {"vocab_size": 512},
        "image_token_offset": 128,
        "audio_token_offset": 256,
    },
    "bamba": _MAMBA,
    "chameleon": _PICTURES,
    "cohere_compass": _COMPASS,
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma": {
        "": {"vision_config": {"model_type": "gemma4_vision"}},
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "dots1": _EXPERTS,
    "dots3_note": _DOTS | {"adapter_in_dim": 64, "adapter_out_dim": 64, "adapter_input_size": 64},
    "dots3_note_text": _DOTS,
    "emu3": _PICTURES,
    "encoder-decoder": {"": {"encoder": {"model_type": "bert"}, "decoder": _DECODER}},
    "falcon_h1": _MAMBA,
    "florence2": {"vision_config": {"embed_dim": [32] * 4, "depths": [1] * 4}},
    "gemma4_assistant": {"": {"text_config": _NO_LAYER_INPUT}},
    "gemma4_unified_assistant": {"": {"text_config": {}}},
    "glm5_next": {"index_topk": 16},
    "granite4_vision": {
        "": {"text_config": {"model_type": "granite4_vision_text"}},
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/7",
    },
    "granitemoehybrid": _MAMBA,
    "hrm_text": {"num_layers_per_stack": 1},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"projector_input_dim": 64},
    "mamba2": {"head_dim": 32},
    "ministral": _HEAD,
    "mistral4": {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "muse_spark": {"audio_config": {"hidden_sizes": [16] * 4, "num_hidden_layers": 4}},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "step3p7": {"sliding_window": 16},
    "vision-encoder-decoder": {"": {"encoder": {"model_type": "vit"}, "decoder": _DECODER}},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 32, "hybrid_layer_ids": [1]},
}
