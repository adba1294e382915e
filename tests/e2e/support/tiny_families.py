"""A tiny random model of any text-generation or image-text family of the installed transformers."""

import copy
import re

import torch
import transformers
from transformers import initialization
from transformers.models.auto import modeling_auto

from support.tiny_hints import HINTS

HEADS = {
    family: names if isinstance(names, str) else names[0]
    for mapping in (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    for family, names in mapping.items()
}
CUT_WRONGLY_BY_TRANSFORMERS = ("hrm_text", "step3p7")  # docs/transformers.md says how.
MOST_PARAMETERS = 16_000_000
VOCABULARY = 128
UNSETTABLE = ("_name_or_path", "output_attentions")
LAYERS = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth|num_blocks|.*_num_(hidden_)?layers"

# The first pattern that matches all of a setting's name gives its largest value.
SIZES = {
    r".*vocab.*|codebook_size|num_embeddings": VOCABULARY,
    r".*head_(dim|size)|d_kv|.*d_head|kv_channels|dim_head": 16,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r".*heads?": 4,
    r".*lora_rank": 16,
    r"rotary_dim|.*d_state|.*state_size": 8,
    r".*(per_tok|per_token|top_?k|moe_k|selected_experts)": 2,
    r"(n|num|num_expert)_groups?|topk_group|.*_n_groups|.*shared_experts?|num_res_blocks": 1,
    r".*experts?(_num)?": 4,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(intermediate|ffn|ff_|mlp|expert).*(size|dim).*|d_ff|dff|n_inner|d_inner|dim_ff": 96,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|_width).*": 64,
    r"d_model|n_embd|d_embed|dim|width|projection_dim|word_embed_proj_dim|.*output_dim": 64,
    r"(base|latent)_channels": 32,
    r"num_filters": 2,
    r"max_position_embeddings|n_positions|max_seq_len|n_ctx": 256,
    r"(mamba_)?chunk_size": 16,
}


def _smaller(name, value):
    if isinstance(value, list) and re.fullmatch(r".*(token_ids?|intermediate_size)", name):
        return [_smaller(name.removesuffix("s"), each) for each in value]
    if not isinstance(value, int) or isinstance(value, bool):
        return value
    if re.fullmatch(r".*token_(id|index)|.*_idx?", name) and value >= VOCABULARY:
        return VOCABULARY // 2 + value % (VOCABULARY // 2)
    return min(
        value, next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), value)
    )


def _varied(items, count):
    """`count` items of a list by layer, of as many kinds as fit."""
    kinds = [item for i, item in enumerate(items) if item not in items[:i]]
    return (kinds * count)[:count]


def _shrunk(settings, hints, layers=2, same_heads=False, with_sections=False):
    """A hint replaces the setting of its name, at any depth."""
    counts = [n for name, n in settings.items() if re.fullmatch(LAYERS, name)]
    small = {}
    for name, value in settings.items():
        if name in UNSETTABLE or (name == "per_layer_config" and name in hints):
            continue
        if isinstance(value, dict) and ("model_type" in value or name.endswith("_config")):
            small[name] = _shrunk(value, hints, layers, same_heads, with_sections)
            small[name] |= copy.deepcopy(hints.get(name, {}))
        elif name in hints:
            small[name] = copy.deepcopy(hints[name])
        elif re.fullmatch(LAYERS, name) and isinstance(value, int):
            small[name] = min(layers or value, value)
        elif layers and isinstance(value, list | tuple) and len(value) in counts and len(value) > 4:
            small[name] = [_smaller(name, each) for each in _varied(list(value), layers)]
        else:
            small[name] = _smaller(name, value)
    if layers and small.get("per_layer_config") and "layer_types" in small:
        kinds = settings["layer_types"]
        by_kind = {kinds[int(i)]: each for i, each in small["per_layer_config"].items()}
        small["per_layer_config"] = {
            i: by_kind[kind] for i, kind in enumerate(small["layer_types"]) if kind in by_kind
        }
    if (same_heads or small.get("kv_lora_rank")) and small.get("num_key_value_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if small.get("qk_rope_head_dim") and "qk_head_dim" in small:
        small["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and ("mrope_section" in rope or with_sections):
        half = int((small.get("head_dim") or 16) * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [(half - 2) // 2, (half - 2) // 2, 2]
    return small


def _build(family, **way):
    model_class = getattr(transformers, HEADS[family])
    hints = HINTS.get(family, {})
    usual = model_class.config_class(**copy.deepcopy(hints.get("", {}))).to_dict()
    config = model_class.config_class.from_dict(_shrunk(usual, hints, **way))
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        count = sum(each.numel() for each in model_class(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config).eval()
    # So that no two tensors are alike, not even norms and biases.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.02)
    return model


def logits_of(model):
    tokens = torch.tensor([[5, 17, 9, 33, 8]], device=model.device)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **extra).logits


def tiny_model(family):
    """One that runs on text alone, if there is any. Raises the first error if none can be built."""
    built, errors = [], []
    for way in ({}, {"same_heads": True}, {"with_sections": True}, {"layers": 4}, {"layers": 0}):
        try:
            built.append(_build(family, **way))
            logits_of(built[-1])
            return built[-1]
        except Exception as error:
            errors.append(error)
        if len(built) == 3:
            break
    if not built:
        raise errors[0]
    return built[0]
