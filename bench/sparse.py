"""Checkpoints of any size that take no room: real safetensors headers, each before a hole."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path

WIDTHS = {"F8_E4M3": 1, "BF16": 2, "F32": 4}

Tensors = dict[str, tuple[str, list[int]]]  # The dtype and shape of each.


@dataclass(frozen=True)
class Model:
    config: dict[str, object]
    tensors: Tensors

    def bytes(self) -> int:
        return sum(WIDTHS[dtype] * math.prod(shape) for dtype, shape in self.tensors.values())

    def write(self, folder: Path, files: int) -> Path:
        folder.mkdir(parents=True)
        names = list(self.tensors)
        weight_map: dict[str, str] = {}
        for number in range(files):
            file = f"model-{number + 1:05}-of-{files:05}.safetensors"
            own = names[len(names) * number // files : len(names) * (number + 1) // files]
            self._write_file(folder / file, own)
            weight_map |= dict.fromkeys(own, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def _write_file(self, path: Path, names: list[str]) -> None:
        header, end = {}, 0
        for name in names:
            dtype, shape = self.tensors[name]
            begin, end = end, end + WIDTHS[dtype] * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)


def _mlp(name: str, hidden: int, inner: int) -> dict[str, list[int]]:
    return {
        f"{name}.gate_proj": [inner, hidden],
        f"{name}.up_proj": [inner, hidden],
        f"{name}.down_proj": [hidden, inner],
    }


def _bf16(modules: dict[str, list[int]]) -> Tensors:
    return {f"{module}.weight": ("BF16", shape) for module, shape in modules.items()}


def _fp8(modules: dict[str, list[int]]) -> Tensors:
    tensors: Tensors = {}
    for module, shape in modules.items():
        tensors[f"{module}.weight"] = ("F8_E4M3", shape)
        tensors[f"{module}.weight_scale_inv"] = ("F32", [math.ceil(size / 128) for size in shape])
    return tensors


def _decoder(layers: list[Tensors], hidden: int, vocabulary: int) -> Tensors:
    norms = _bf16({"input_layernorm": [hidden], "post_attention_layernorm": [hidden]})
    tensors = _bf16({"model.embed_tokens": [vocabulary, hidden]})
    for number, layer in enumerate(layers):
        tensors |= {f"model.layers.{number}.{name}": one for name, one in (layer | norms).items()}
    return tensors | _bf16({"model.norm": [hidden], "lm_head": [vocabulary, hidden]})


def llama(hidden: int, ffn: int, heads: int, layers: int, vocabulary: int = 128256) -> Model:
    """With 8 KV heads, as every Llama 3 has."""
    attention = {
        f"self_attn.{name}_proj": [hidden if name in "qo" else hidden // heads * 8, hidden]
        for name in "qkvo"
    }
    layer = _bf16(attention | _mlp("mlp", hidden, ffn))
    sizes = {"dim": hidden, "hidden_dim": ffn, "n_heads": heads, "n_kv_heads": 8}
    config = {"model_type": "llama", "n_layers": layers, "vocab_size": vocabulary, **sizes}
    return Model(config, _decoder([layer] * layers, hidden, vocabulary))


def llama_70b() -> Model:
    return llama(hidden=8192, ffn=28672, heads=64, layers=80)


def llama_405b() -> Model:
    return llama(hidden=16384, ffn=53248, heads=128, layers=126)


def deepseek_v3() -> Model:
    """In fp8 blocks, without the layer for multi-token prediction, which a load skips."""
    hidden, heads, experts = 7168, 128, 256
    attention = _fp8(
        {
            "self_attn.q_a_proj": [1536, hidden],
            "self_attn.q_b_proj": [heads * (128 + 64), 1536],
            "self_attn.kv_a_proj_with_mqa": [512 + 64, hidden],
            "self_attn.kv_b_proj": [heads * (128 + 128), 512],
            "self_attn.o_proj": [hidden, heads * 128],
        }
    ) | _bf16({"self_attn.q_a_layernorm": [1536], "self_attn.kv_a_layernorm": [512]})
    dense = attention | _fp8(_mlp("mlp", hidden, 18432))
    mixture = attention | _bf16({"mlp.gate": [experts, hidden]})
    mixture["mlp.gate.e_score_correction_bias"] = ("F32", [experts])
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
        mixture |= _fp8(_mlp(f"mlp.{expert}", hidden, 2048))
    config: dict[str, object] = {
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    return Model(config, _decoder([dense] * 3 + [mixture] * 58, hidden, 129280))
