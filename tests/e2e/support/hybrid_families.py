"""Small hybrid and multimodal models, with the config keys and tensor names of published ones."""

import copy
import json
import re

import torch
import transformers

from support.checkpoints import write_safetensors
from support.resharding import read_hf
from support.tiny_families import HEADS

_TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {
    "num_experts": 4,
    "norm_topk_prob": True,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}
_DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_NEXT = _TEXT | _DELTA_NET | {"head_dim": 32, "full_attention_interval": 2}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_QWEN3_5 = _NEXT | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_QWEN_VL = _TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
_PATCHES = {"depth": 2, "num_heads": 4, "patch_size": 4}
_TOWER = _PATCHES | {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
_TOWER3 = _TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
_DEEP_TOWER = _TOWER3 | {"deepstack_visual_indexes": [0]}
_MAMBA2 = _TEXT | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_LLAMA4 = _TEXT | {
    "head_dim": 32,
    "intermediate_size_mlp": 80,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
}
_GEMMA4 = _TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
}

SETTINGS = {
    "qwen3_next": _NEXT | _SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "qwen3_5": {
        "text_config": _QWEN3_5 | {"tie_word_embeddings": True},
        "vision_config": _TOWER3,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _SHARED, "vision_config": _TOWER3},
    "qwen2_vl": _QWEN_VL | {"vision_config": _PATCHES | {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": _QWEN_VL | {"vision_config": _TOWER | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {"text_config": _QWEN_VL | {"head_dim": 16}, "vision_config": _DEEP_TOWER},
    "qwen3_vl_moe": {
        "text_config": _QWEN_VL | _EXPERTS | {"mlp_only_layers": [0], "tie_word_embeddings": False},
        "vision_config": _DEEP_TOWER,
        "transformers_version": "4.57.0",
    },
    "kimi_linear": _TEXT
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "mla_use_nope": True,
        "num_experts": 4,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "moe_intermediate_size": 48,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 8,
            "head_dim": 16,
            "short_conv_kernel_size": 3,
        },
    },
    "nemotron_h": _TEXT
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*-E",
        "num_nextn_predict_layers": 1,
        "mtp_hybrid_override_pattern": "*E",
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 4,
        "ssm_state_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 80,
        "moe_latent_size": 32,
    },
    "granitemoehybrid": _MAMBA2
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 48,
        "tie_word_embeddings": True,
    },
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 96, "mamba_n_groups": 2, "mamba_rms_norm": True},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1], "mamba_n_groups": 2},
    "jamba": _TEXT | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    # save_pretrained cuts the convolution in thirds, which suits only Q, K and V of one size.
    "olmo_hybrid": _TEXT
    | _DELTA_NET
    | {"linear_value_head_dim": 8, "linear_allow_neg_eigval": False},
    "llama4_text": _LLAMA4,
    "llama4": {
        "text_config": _LLAMA4,
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "num_attention_heads": 4,
            "intermediate_size": 128,
            "image_size": 16,
            "patch_size": 4,
            "projector_input_dim": 48,
            "projector_output_dim": 48,
            "vision_output_dim": 48,
        },
    },
    "gemma4_text": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "gemma4": {
        "text_config": _GEMMA4
        | {
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 128,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 4,
            "position_embedding_size": 16,
            "use_clipped_linears": True,
            "standardize": True,
        },
        "audio_config": {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "subsampling_conv_channels": [16, 4],
            "output_proj_dims": 24,
        },
    },
}

# From what save_pretrained writes to what is published, where they differ.
PUBLISHED_NAMES = {
    "kimi_linear": {r"block_sparse_moe(\.(gate|up|down)_proj)": r"mlp\1"},
    "olmo_hybrid": {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
}


def build(family, settings):
    kind = getattr(transformers, HEADS[family])
    torch.manual_seed(0)
    return kind(kind.config_class.from_dict(copy.deepcopy(settings))).eval()


def random_model(family, settings=None):
    model = build(family, settings or SETTINGS[family])
    for tensor in model.state_dict().values():
        tensor.nan_to_num_(0, 1, -1).clamp_(-9, 9).add_(torch.randn_like(tensor), alpha=0.02)
    return model


def _layer(tensors, number, prefix):
    found = {re.search(rf"(?<!visual)\.layers\.{number}\.(.*)", name): name for name in tensors}
    return {f"{prefix}.{match[1]}": tensors[name].clone() for match, name in found.items() if match}


def mtp_tensors(family, tensors, hidden):
    """transformers builds no MTP layers: they are like its own, between a few more tensors."""
    if family == "nemotron_h":
        layers = _layer(tensors, 1, "mtp.layers.0") | _layer(tensors, 3, "mtp.layers.1")
        join = "layers.0.eh_proj"
        norms = ("layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm")
    elif family.startswith(("qwen3_next", "qwen3_5")):
        layers = _layer(tensors, 1, "mtp.layers.0")
        join, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    else:
        return {}
    layers[f"mtp.{join}.weight"] = torch.randn(hidden, 2 * hidden)
    return layers | {f"mtp.{norm}.weight": torch.randn(hidden) for norm in norms}


def write_published(family, folder, settings=None):
    settings = settings or SETTINGS[family]
    model = random_model(family, settings)
    saved = folder.with_name("as_saved")
    model.save_pretrained(saved)
    tensors = read_hf(saved)
    for pattern, published in PUBLISHED_NAMES.get(family, {}).items():
        tensors = {re.sub(pattern, published, name): each for name, each in tensors.items()}
    if family == "qwen3_vl_moe":
        tensors |= {
            name: each.mT.contiguous() for name, each in tensors.items() if "experts" in name
        }
    tensors |= mtp_tensors(family, tensors, model.config.get_text_config().hidden_size)
    return write_safetensors(folder, tensors, published_config(family, settings))


def published_config(family, settings):
    return json.loads(json.dumps(settings)) | {
        "model_type": family,
        "architectures": [HEADS[family]],
    }
