"""Small transformers models, and what they generate."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import META_AXES, write_meta_shards
from support.quantized import Fp8

PROMPT = [3, 14, 15, 9, 2]
TOKENS = 5
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.": "attention.",
    "mlp.": "feed_forward.",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
} | {f"{letter}_proj": f"w{letter}" for letter in "qkvo"}


def llama_config(**changes):
    sizes = {
        "hidden_size": 48,
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "intermediate_size": 132,
        "num_hidden_layers": 2,
        "vocab_size": 50,
        "initializer_range": 0.3,
    }
    return transformers.LlamaConfig(**sizes | changes)


def mixtral_config(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.MixtralConfig(**sizes | heads | changes, num_local_experts=4)


def gpt2_config():
    return transformers.GPT2Config(
        n_embd=24, n_head=6, n_layer=2, n_positions=16, vocab_size=101, initializer_range=0.3
    )


def t5_config(**changes):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return transformers.T5Config(**sizes | changes, vocab_size=40, decoder_start_token_id=0)


def build(config, **options):
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config, **options).eval()


def build_on_meta(config, **options):
    with torch.device("meta"):
        return build(config, **options)


def write_model(folder, config):
    """With noise on every weight, since fresh norms and biases would hide a mix-up."""
    torch.manual_seed(0)
    model = build(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return model


def write_fp8_model(folder, config):
    """Returns what is stored."""
    write_model(folder, config)
    scheme, stored = Fp8("block"), load_file(folder / "model.safetensors")
    for name, whole in list(stored.items()):
        if "self_attn" in name or "experts" in name:
            parts = scheme.draw(*whole.shape)
            parts["weight_scale_inv"] /= 8
            stored |= {name.replace("weight", leaf): part for leaf, part in parts.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = scheme.config()
    config.save_pretrained(folder)
    return stored


def write_as_meta(folder, model, count):
    config = model.config
    shards = [{} for _ in range(count)]
    for name, whole in model.state_dict().items():
        for ours, theirs in META_NAMES.items():
            name = name.replace(ours, theirs)
        module = name.split(".")[-2]
        if module in ("wq", "wk"):  # Meta has each head's rows in pairs, not in halves.
            whole = whole.view(-1, 2, config.head_dim // 2, config.hidden_size)
            whole = whole.transpose(1, 2).flatten(0, 2)
        axis = (META_AXES | {"tok_embeddings": 1}).get(module)
        for index, shard in enumerate(shards):
            shard[name] = (whole if axis is None else whole.chunk(count, axis)[index]).clone()
    params = {
        "dim": config.hidden_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
    }
    write_meta_shards(folder, shards, params)


@torch.no_grad()
def greedy_logits(model, prompt=PROMPT):
    """For each step of transformers' own greedy search."""
    generated = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=TOKENS,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(generated.logits)


def download(model_id):
    import huggingface_hub
    import pytest

    try:
        for name in ["config.json", "model.safetensors"]:
            path = huggingface_hub.hf_hub_download(model_id, name)
    except OSError as error:
        pytest.skip(f"cannot download {model_id}: {type(error).__name__}")
    return path.rpartition("/")[0]
