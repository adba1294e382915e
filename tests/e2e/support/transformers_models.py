"""Small models built by transformers, and T5's slices by plain torch."""

import torch

LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
T5 = {
    "model_type": "t5",
    "vocab_size": 511,
    "d_model": 48,
    "d_kv": 16,
    "d_ff": 256,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
}
CONFIGS = {
    "llama": LLAMA,
    "llama-tied": LLAMA | {"tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "vocab_size": 1001, "n_embd": 64, "n_layer": 4, "n_head": 4},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 4},
    "t5": T5,
    "t5-gated": T5 | {"feed_forward_proj": "gated-gelu"},
}
T5_AXES = {
    **dict.fromkeys(["q", "k", "v", "wi", "wi_0", "wi_1"], 0),
    **dict.fromkeys(["o", "wo", "relative_attention_bias"], 1),
}


def build(name):
    """With seeded random weights, in fp32."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(**CONFIGS[name])
    factory = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    return factory.from_config(config).eval()


def t5_slices(tensors, tp):
    def part(name, whole, rank):
        module = name.split(".")[-2]
        if module in ("shared", "embed_tokens", "lm_head"):
            padding = whole.new_zeros(-len(whole) % tp, whole.shape[1])
            return torch.cat([whole, padding]).chunk(tp)[rank]
        return whole.chunk(tp, T5_AXES[module])[rank] if module in T5_AXES else whole

    return [{name: part(name, t, rank) for name, t in tensors.items()} for rank in range(tp)]
