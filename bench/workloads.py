"""The checkpoints to load, and what each rank must end up holding."""

import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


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

    def values(self) -> torch.Tensor:
        """Random bf16 seeded by the name. Raw bits, as drawing normals takes ten times as long."""
        words = np.random.SFC64(zlib.crc32(self.name.encode())).random_raw(
            math.prod(self.shape) // 4
        )
        words &= np.uint64(0xBFFF_BFFF_BFFF_BFFF)  # Without its top exponent bit a value is finite.
        return torch.from_numpy(words.view(np.int16)).view(torch.bfloat16).reshape(self.shape)


@dataclass(frozen=True)
class Llama:
    """An untied bf16 Llama in one safetensors file."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int

    def weights(self) -> list[Weight]:
        hidden, kv_rows = self.hidden, self.hidden // self.heads * self.kv_heads
        layer_weights = [
            Weight("input_layernorm", (hidden,), None),
            Weight("self_attn.q_proj", (hidden, hidden), 0),
            Weight("self_attn.k_proj", (kv_rows, hidden), 0),
            Weight("self_attn.v_proj", (kv_rows, hidden), 0),
            Weight("self_attn.o_proj", (hidden, hidden), 1),
            Weight("post_attention_layernorm", (hidden,), None),
            Weight("mlp.gate_proj", (self.ffn, hidden), 0),
            Weight("mlp.up_proj", (self.ffn, hidden), 0),
            Weight("mlp.down_proj", (hidden, self.ffn), 1),
        ]
        return [
            Weight("model.embed_tokens.weight", (self.vocabulary, hidden), 0),
            *(
                Weight(
                    f"model.layers.{layer}.{weight.name}.weight", weight.shape, weight.split_axis
                )
                for layer in range(self.layers)
                for weight in layer_weights
            ),
            Weight("model.norm.weight", (hidden,), None),
            Weight("lm_head.weight", (self.vocabulary, hidden), 0),
        ]

    def tensor_bytes(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights()) * torch.bfloat16.itemsize

    def write(self, folder: Path) -> None:
        folder.mkdir()
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.ffn,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }
        (folder / "config.json").write_text(json.dumps(config))
        path = folder / "model.safetensors"
        save_file({weight.name: weight.values() for weight in self.weights()}, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Or the write-back would run beside the first timings.


WORKLOADS = {
    "llama-1b": Llama(hidden=2048, layers=16, heads=32, kv_heads=8, ffn=8192, vocabulary=128256),
    "small": Llama(hidden=512, layers=4, heads=16, kv_heads=8, ffn=2048, vocabulary=32000),
    "tiny": Llama(hidden=64, layers=1, heads=8, kv_heads=8, ffn=64, vocabulary=64),
}
