"""The models to load, and what each rank must end up holding."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    split_axis: int | None

    def index(self, rank: int, ranks: int) -> tuple[slice, ...]:
        if self.split_axis is None:
            return (slice(None),)
        length = self.shape[self.split_axis] // ranks
        return (slice(None),) * self.split_axis + (slice(rank * length, (rank + 1) * length),)

    def byte_count(self) -> int:
        return math.prod(self.shape) * torch.bfloat16.itemsize

    def values(self) -> torch.Tensor:
        """Random bf16 seeded by the name. Raw bits, as drawing normals takes ten times as long."""
        words = np.random.SFC64(zlib.crc32(self.name.encode())).random_raw(self.byte_count() // 8)
        # Exponents from -15 to 0: real weights neither overflow fp16 nor make casts crawl.
        words &= np.uint64(0x87FF_87FF_87FF_87FF)
        words |= np.uint64(0x3800_3800_3800_3800)
        return torch.from_numpy(words.view(np.int16)).view(torch.bfloat16).reshape(self.shape)


@dataclass(frozen=True)
class Model:
    """An untied bf16 Llama or, with experts, a Qwen3 mixture of experts."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    experts: int = 0

    def weights(self) -> list[Weight]:
        layer_weights = self._attention() + self._feed_forward()
        return [
            Weight("model.embed_tokens.weight", (self.vocabulary, self.hidden), 0),
            *(
                Weight(f"model.layers.{layer}.{name}.weight", shape, axis)
                for layer in range(self.layers)
                for name, shape, axis in layer_weights
            ),
            Weight("model.norm.weight", (self.hidden,), None),
            Weight("lm_head.weight", (self.vocabulary, self.hidden), 0),
        ]

    def tensor_bytes(self) -> int:
        return sum(weight.byte_count() for weight in self.weights())

    def config(self) -> dict[str, object]:
        config: dict[str, object] = {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.ffn,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }
        if self.experts:
            config.update(
                model_type="qwen3_moe", num_experts=self.experts, moe_intermediate_size=self.ffn
            )
        return config

    def _attention(self) -> list[tuple[str, tuple[int, ...], int | None]]:
        hidden, head = self.hidden, self.hidden // self.heads
        head_norms = ["self_attn.q_norm", "self_attn.k_norm"] if self.experts else []
        return [
            ("input_layernorm", (hidden,), None),
            ("self_attn.q_proj", (hidden, hidden), 0),
            ("self_attn.k_proj", (head * self.kv_heads, hidden), 0),
            ("self_attn.v_proj", (head * self.kv_heads, hidden), 0),
            ("self_attn.o_proj", (hidden, hidden), 1),
            *((name, (head,), None) for name in head_norms),
            ("post_attention_layernorm", (hidden,), None),
        ]

    def _feed_forward(self) -> list[tuple[str, tuple[int, ...], int | None]]:
        weights: list[tuple[str, tuple[int, ...], int | None]] = []
        if self.experts:
            weights.append(("mlp.gate", (self.experts, self.hidden), None))
        for module in [f"mlp.experts.{expert}" for expert in range(self.experts)] or ["mlp"]:
            weights += [
                (f"{module}.gate_proj", (self.ffn, self.hidden), 0),
                (f"{module}.up_proj", (self.ffn, self.hidden), 0),
                (f"{module}.down_proj", (self.hidden, self.ffn), 1),
            ]
        return weights


LLAMA_1B = Model(hidden=2048, layers=16, heads=32, kv_heads=8, ffn=8192, vocabulary=128256)
TINY = Model(hidden=64, layers=1, heads=8, kv_heads=8, ffn=64, vocabulary=64)
