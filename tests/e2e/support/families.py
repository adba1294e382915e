"""A small model of each built-in architecture, built and saved by transformers."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

# No two sizes are equal, so that a swapped pair shows. Two KV heads are repeated at tp 4.
TEXT = {
    "hidden_size": 48,
    "num_attention_heads": 8,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 10}
VISION = {
    "hidden_size": 24,
    "num_attention_heads": 4,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "image_size": 12,
    "patch_size": 4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
LATENT = TEXT | {
    "num_key_value_heads": 8,
    "q_lora_rank": 7,
    "kv_lora_rank": 9,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
}
T5 = {"d_model": 48, "d_kv": 10, "num_heads": 8, "d_ff": 20, "num_layers": 2, "vocab_size": 50}
IMAGE_TOKEN = 49


def llava(text, vision, **settings):
    return "LlavaForConditionalGeneration", {
        "text_config": GROUPED | text,
        "vision_config": VISION | vision,
        "image_token_index": IMAGE_TOKEN,
        **settings,
    }


FAMILIES = {
    "llama": ("LlamaForCausalLM", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", GROUPED),
    "qwen2": ("Qwen2ForCausalLM", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", GROUPED),
    "gemma3_text": ("Gemma3ForCausalLM", GROUPED),
    "phi3": ("Phi3ForCausalLM", GROUPED),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 48, "n_head": 8, "n_layer": 2, "vocab_size": 50}),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT | {"hidden_size": 64}),
    "t5": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "bert": ("BertForPreTraining", TEXT),
    "vit": ("ViTForImageClassification", VISION | {"num_labels": 5}),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 14}),
    "llava": llava({"model_type": "llama"}, {"model_type": "clip_vision_model"}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GROUPED,
            "vision_config": VISION | {"vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": IMAGE_TOKEN,
        },
    ),
    "mixtral": ("MixtralForCausalLM", GROUPED | EXPERTS),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        GROUPED | EXPERTS | {"moe_intermediate_size": 12, "mlp_only_layers": [0]},
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", LATENT),
    "gpt_oss": ("GptOssForCausalLM", GROUPED | EXPERTS),
}

# Other heads, and settings that change which tensors there are.
VARIANTS = {
    "llama-score": ("LlamaForSequenceClassification", GROUPED | {"num_labels": 3}),
    "gpt2-score": ("GPT2ForSequenceClassification", FAMILIES["gpt2"][1] | {"pad_token_id": 0}),
    "gpt_neox-score": ("GPTNeoXForSequenceClassification", FAMILIES["gpt_neox"][1]),
    "bert-bare": ("BertModel", TEXT),
    "bert-untied": ("BertForMaskedLM", TEXT | {"tie_word_embeddings": False}),
    "bert-decoder": ("BertLMHeadModel", TEXT | {"is_decoder": True, "add_cross_attention": True}),
    "bert-labels": ("BertForTokenClassification", TEXT | {"num_labels": 7}),
    "bert-choice": ("BertForMultipleChoice", TEXT),
    "bert-answers": ("BertForQuestionAnswering", TEXT),
    "bert-sentences": ("BertForNextSentencePrediction", TEXT),
    "vit-bare": ("ViTModel", VISION | {"qkv_bias": False, "image_size": [12, 20]}),
    "vit-masked": ("ViTForMaskedImageModeling", VISION | {"encoder_stride": 4}),
    "clip-text": ("CLIPTextModel", TEXT),
    "clip-text-projected": ("CLIPTextModelWithProjection", TEXT),
    "clip-vision": ("CLIPVisionModel", VISION),
    "clip-vision-projected": ("CLIPVisionModelWithProjection", VISION),
    "siglip-vision": ("SiglipVisionModel", VISION),
    "llava-qwen2": llava(
        {"model_type": "qwen2", "tie_word_embeddings": True},
        {"model_type": "siglip_vision_model"},
        vision_feature_layer=[-2, -1],
        vision_feature_select_strategy="full",
    ),
    "qwen3_moe-step": (
        "Qwen3MoeForCausalLM",
        GROUPED | EXPERTS | {"moe_intermediate_size": 12, "decoder_sparse_step": 2},
    ),
    "deepseek_v3-plain-query": ("DeepseekV3ForCausalLM", LATENT | {"q_lora_rank": None}),
}


def model_class(family):
    import transformers  # Slow to import.

    return getattr(transformers, (FAMILIES | VARIANTS)[family][0])


@dataclass(frozen=True)
class Saved:
    module: torch.nn.Module
    folder: Path
    tensors: dict

    def config(self):
        return json.loads((self.folder / "config.json").read_text())


@functools.cache
def saved_model(family, scratch):
    """Tests share the result, and must not change it."""
    settings = (FAMILIES | VARIANTS)[family][1]
    kind = model_class(family)
    config = kind.config_class(
        **settings, attn_implementation="eager", experts_implementation="eager"
    )
    torch.manual_seed(0)
    module = kind(config).eval()
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    folder = scratch / "families" / family
    module.save_pretrained(folder)
    return Saved(module, folder, load_file(folder / "model.safetensors"))
