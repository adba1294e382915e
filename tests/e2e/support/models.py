"""Small models with seeded random weights. The default sizes split at tp 1, 2, 3, 4, 6 and 12."""

import zlib
from dataclasses import dataclass

import torch


def random_tensors(shapes, dtype):
    def draw(name, shape):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randn(shape, generator=generator).to(dtype)

    return {name: draw(name, shape) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Llama:
    heads: int = 24
    kv_heads: int = 12
    head_dim: int = 4
    ffn_multiple: int = 24
    vocabulary: int = 50
    layers: int = 2
    tied: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def hidden(self):
        return self.heads * self.head_dim

    @property
    def ffn(self):
        """Meta's rule, as params.json has no key for it."""
        return -(-(8 * self.hidden // 3) // self.ffn_multiple) * self.ffn_multiple

    def hf_config(self):
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.ffn,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "torch_dtype": str(self.dtype).removeprefix("torch."),
        }

    def meta_params(self):
        return {
            "dim": self.hidden,
            "n_heads": self.heads,
            "n_kv_heads": self.kv_heads,
            "multiple_of": self.ffn_multiple,
            "n_layers": self.layers,
            "vocab_size": self.vocabulary,
            "norm_eps": 1e-5,
        }

    def hf_tensors(self):
        return random_tensors({hf: shape for hf, _, shape in self._weights()}, self.dtype)

    def meta_tensors(self):
        return random_tensors({meta: shape for _, meta, shape in self._weights()}, self.dtype)

    def _weights(self):
        hidden, kv_rows = self.hidden, self.kv_heads * self.head_dim
        yield "model.embed_tokens.weight", "tok_embeddings.weight", (self.vocabulary, hidden)
        for layer in range(self.layers):
            for hf, meta, shape in [
                ("input_layernorm", "attention_norm", (hidden,)),
                ("self_attn.q_proj", "attention.wq", (hidden, hidden)),
                ("self_attn.k_proj", "attention.wk", (kv_rows, hidden)),
                ("self_attn.v_proj", "attention.wv", (kv_rows, hidden)),
                ("self_attn.o_proj", "attention.wo", (hidden, hidden)),
                ("post_attention_layernorm", "ffn_norm", (hidden,)),
                ("mlp.gate_proj", "feed_forward.w1", (self.ffn, hidden)),
                ("mlp.down_proj", "feed_forward.w2", (hidden, self.ffn)),
                ("mlp.up_proj", "feed_forward.w3", (self.ffn, hidden)),
            ]:
                yield f"model.layers.{layer}.{hf}.weight", f"layers.{layer}.{meta}.weight", shape
        yield "model.norm.weight", "norm.weight", (hidden,)
        if not self.tied:
            yield "lm_head.weight", "output.weight", (self.vocabulary, hidden)


@dataclass(frozen=True)
class Gpt2:
    heads: int = 12
    head_dim: int = 4
    vocabulary: int = 101
    positions: int = 16
    layers: int = 2
    prefix: str = "transformer."

    @property
    def kv_heads(self):
        return self.heads

    def hf_config(self):
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_embd": self.heads * self.head_dim,
            "n_head": self.heads,
            "n_layer": self.layers,
            "n_positions": self.positions,
            "vocab_size": self.vocabulary,
        }

    def hf_tensors(self):
        hidden = self.heads * self.head_dim
        modules = {"ln_f": (hidden,)}
        for layer in range(self.layers):
            modules |= {
                f"h.{layer}.ln_1": (hidden,),
                f"h.{layer}.attn.c_attn": (hidden, 3 * hidden),
                f"h.{layer}.attn.c_proj": (hidden, hidden),
                f"h.{layer}.ln_2": (hidden,),
                f"h.{layer}.mlp.c_fc": (hidden, 4 * hidden),
                f"h.{layer}.mlp.c_proj": (4 * hidden, hidden),
            }
        shapes = {"wte.weight": (self.vocabulary, hidden), "wpe.weight": (self.positions, hidden)}
        for module, shape in modules.items():
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}
        return random_tensors(
            {self.prefix + n: shape for n, shape in shapes.items()}, torch.float32
        )
