"""Tiny checkpoints of DeepSeek's relatives and a few others, in their published form.

The tensors are those of transformers' models. The configs have only the keys given here.
"""

import copy
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from support.checkpoints import write_safetensors
from support.resharding import read_hf

HIDDEN, VOCABULARY = 64, 128
SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = SIZES | TOKENS
GROUPED = TEXT | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTING = EXPERTS | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
HEADS = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 32}
RANKS = {"q_lora_rank": 48, "kv_lora_rank": 24, "num_key_value_heads": 4}
LATENT = TEXT | ROUTING | HEADS | RANKS | {"intermediate_size": 96}
BIASED = {"topk_method": "noaux_tc"}
MTP = {"num_nextn_predict_layers": 1}
INDEXER = {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 16}
V4 = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
}
WHISPER = TOKENS | {
    "d_model": HIDDEN,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 80,
    "max_source_positions": 20,
    "max_target_positions": 64,
    "decoder_start_token_id": 1,
}
PIXTRAL = SIZES | {"model_type": "pixtral", "hidden_size": 128, "intermediate_size": 80}
NEW_FALCON = TEXT | {"new_decoder_architecture": True, "num_kv_heads": 2}


@dataclass
class Case:
    architecture: str
    settings: dict
    mtp_repeats_vocabulary: bool = True


def _mistral3(text):
    settings = {"text_config": text, "vision_config": PIXTRAL, "tie_word_embeddings": False}
    return Case("Mistral3ForConditionalGeneration", settings)


# By model type, and after a dash the variant.
CASES = {
    "deepseek_v3": Case("DeepseekV3ForCausalLM", LATENT | BIASED | MTP),
    "deepseek_v2": Case("DeepseekV2ForCausalLM", LATENT),
    "deepseek_v2-lite": Case("DeepseekV2ForCausalLM", LATENT | {"q_lora_rank": None}),
    "deepseek_v32": Case("DeepseekV32ForCausalLM", LATENT | BIASED | INDEXER | MTP),
    "deepseek_v4": Case("DeepseekV4ForCausalLM", TEXT | EXPERTS | BIASED | INDEXER | V4 | MTP),
    "kimi_k2": Case("DeepseekV3ForCausalLM", LATENT | BIASED | {"num_nextn_predict_layers": 0}),
    "glm4_moe": Case("Glm4MoeForCausalLM", GROUPED | ROUTING | MTP | {"attention_bias": True}),
    "glm4_moe-4.6": Case(
        "Glm4MoeForCausalLM",
        GROUPED | ROUTING | MTP | {"use_qk_norm": True},
        mtp_repeats_vocabulary=False,
    ),
    "glm4_moe_lite": Case("Glm4MoeLiteForCausalLM", LATENT | BIASED | MTP),
    "glm_moe_dsa": Case(
        "GlmMoeDsaForCausalLM", LATENT | BIASED | INDEXER | MTP, mtp_repeats_vocabulary=False
    ),
    "glm_moe_dsa-shared_indexers": Case(
        "GlmMoeDsaForCausalLM",
        LATENT | BIASED | INDEXER | {"num_hidden_layers": 4, "index_topk_freq": 2},
    ),
    "minimax_m2": Case(
        "MiniMaxM2ForCausalLM",
        GROUPED
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16}
        | {"use_routing_bias": True, "scoring_func": "sigmoid"},
    ),
    "mistral4": Case("Mistral4ForCausalLM", LATENT),
    "mistral3": _mistral3(GROUPED | {"model_type": "mistral"}),
    "mistral3-mistral4": _mistral3(
        LATENT | {"model_type": "mistral4", "architectures": ["Mistral4ForCausalLM"]}
    ),
    "falcon": Case("FalconForCausalLM", TEXT),
    "falcon-new": Case("FalconForCausalLM", NEW_FALCON | {"bias": True}),
    "falcon-one_norm": Case(
        "FalconForCausalLM",
        NEW_FALCON | {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False},
    ),
    "falcon-alibi": Case(
        "FalconForCausalLM",
        TEXT | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    ),
    "whisper": Case("WhisperForConditionalGeneration", WHISPER),
}


def family_of(case):
    return case.partition("-")[0]


def config_of(case, **changes):
    named = {"model_type": family_of(case), "architectures": [CASES[case].architecture]}
    return copy.deepcopy(CASES[case].settings | named | {"dtype": "float32"} | changes)


def build(config):
    import transformers  # Slow to import.

    kind = getattr(transformers, config["architectures"][0])
    settings = {key: value for key, value in config.items() if key != "model_type"}
    torch.manual_seed(0)
    return kind(kind.config_class(**copy.deepcopy(settings))).eval()


def saved_tensors(config):
    with tempfile.TemporaryDirectory() as scratch:
        build(config).save_pretrained(scratch)
        return {name: tensor.clone() for name, tensor in read_hf(Path(scratch)).items()}


def _with_mtp_past_the_layers(case, config):
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    tensors = saved_tensors(config | {"num_hidden_layers": layers + 1})
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    shapes["eh_proj"] = (hidden, 2 * hidden)
    if CASES[case].mtp_repeats_vocabulary:
        shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (VOCABULARY, hidden))
    return tensors | {
        f"model.layers.{layers}.{name}.weight": torch.randn(shape) for name, shape in shapes.items()
    }


def _as_deepseek_v4(config):
    """transformers renames only some tensors back when it saves."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    renames = {
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"\.attn\.norm": ".attn.kv_norm",
        rf"^layers\.{layers}": "mtp.0",
    }
    tensors = {}
    for name, tensor in saved_tensors(config | {"num_hidden_layers": layers + 1}).items():
        for pattern, published in renames.items():
            name = re.sub(pattern, published, name)
        tensors[name] = tensor
    for name in ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale"):
        tensors[f"mtp.0.{name}"] = torch.randn_like(tensors[name])
    for source in "eh":
        tensors[f"mtp.0.{source}norm.weight"] = torch.randn(hidden)
        tensors[f"mtp.0.{source}_proj.weight"] = torch.randn(hidden, hidden)
    return tensors


def published_tensors(case):
    config = config_of(case)
    if family_of(case) == "deepseek_v4":
        return _as_deepseek_v4(config)
    if config.get("num_nextn_predict_layers"):
        return _with_mtp_past_the_layers(case, config)
    return saved_tensors(config)


def write_published(folder, case):
    return write_safetensors(folder, published_tensors(case), config_of(case))
