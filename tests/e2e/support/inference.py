"""Small transformers models, and what they generate."""

import torch
import transformers

PROMPT = [3, 14, 15, 9, 2]
TOKENS = 5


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
