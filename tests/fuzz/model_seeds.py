"""One small model as settings, as whole folders, and as what a rank offers in a transfer."""

import json
import pickle
import struct

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 8,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0},
}
PARAMS = {"dim": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 8, "multiple_of": 16}
PARAMS |= {"norm_eps": 1e-5, "use_scaled_rope": True}
ARGS = {"hidden_size": 16, "num_attention_heads": 2, "num_layers": 1, "padded_vocab_size": 8}
ARGS |= {"ffn_hidden_size": 32, "window_size": [4, 0], "tokenizer_type": "Llama2Tokenizer"}
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "modules_to_save": ["lm_head"]}
LORA |= {"rank_pattern": {"k_proj": 4}, "alpha_pattern": {r"layers\.[0-9]+\..*": 0.5}}
LORA |= {"use_rslora": True, "use_dora": False, "init_lora_weights": "eva", "lora_bias": False}
MODULE = "model.layers.0.self_attn.q_proj"
# A built-in one would take most of the fuzzer's time to parse.
ARCHITECTURE = {
    "sizes": {"hidden": "hidden_size ?? 16"},
    "splits": {"query": {"kind": "rows", "count": "hidden"}},
    "modules": {f"{MODULE}.weight": ["query", "hidden"], "lm_head.weight": [8, "hidden"]},
}

GROUP = {"num_bits": 4, "group_size": 8, "symmetric": True, "strategy": "group", "actorder": None}
# Each quantiser's settings, and the tensors that it makes of MODULE.
QUANTIZED = [
    (
        {"quant_method": "fp8", "weight_block_size": [8, 8], "ignored_layers": ["lm_head"]},
        {"weight": ("F8_E4M3", 16, 16), "weight_scale_inv": ("F32", 2, 2)},
    ),
    (
        {"quant_method": "gptq", "bits": 4, "group_size": 8, "desc_act": True}
        | {"dynamic": {"-:.*head": {}, "+:.*mlp.*": {"bits": 8}}},
        {"qweight": ("I32", 2, 16), "qzeros": ("I32", 2, 2), "scales": ("F16", 2, 16)}
        | {"g_idx": ("I32", 16)},
    ),
    (
        {"quant_method": "awq", "bits": 4, "group_size": 8, "version": "gemm"},
        {"qweight": ("I32", 16, 2), "qzeros": ("I32", 2, 2), "scales": ("F16", 2, 16)},
    ),
    (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*head"]}
        | {"config_groups": {"0": {"targets": ["Linear", "re:.*proj"], "weights": GROUP}}},
        {"weight_packed": ("I32", 16, 2), "weight_scale": ("F16", 16, 2)}
        | {"weight_shape": ("I64", 2)},
    ),
    (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        {"weight": ("U8", 16, 8), "weight_scale": ("F8_E4M3", 16, 1), "weight_scale_2": ("F32",)},
    ),
]


def packed(value):
    return json.dumps(value, separators=(",", ":")).encode()


def settings_seeds():
    """The first byte of each tells the fuzzer what it is."""
    yield b"l" + packed(LORA)
    for settings, _ in QUANTIZED:
        yield b"g" + packed({"quantization_config": settings})
        yield b"g{}\0" + packed(settings)
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "FP8_PB_WO"}}
    yield b"o{}\0" + packed({"quantization": {"quant_algo": "MIXED", "quantized_layers": layers}})
    for kind, source, other in [
        (b"h", CONFIG, PARAMS),
        (b"p", PARAMS, CONFIG),
        (b"m", ARGS, CONFIG),
        (b"m", ARGS | {"swiglu": True, "num_experts": 2, "use_rope_scaling": True}, CONFIG),
    ]:
        yield kind + packed(source)
        yield kind + packed(source) + b"\0" + packed(other)


def header(tensors, **metadata):
    entries = {name: {"dtype": dtype, "shape": shape} for name, (dtype, *shape) in tensors.items()}
    return packed(entries | {"__metadata__": metadata})


def metadata_of_rank(rank):
    """As a rank leaves it that saved without collectives."""
    origin, shape = torch.Size((2 * rank, 0)), torch.Size((2, 2))
    tensor = dcp.TensorStorageMetadata(
        dcp.metadata.TensorProperties(torch.float32),
        torch.Size((4, 2)),
        [dcp.ChunkStorageMetadata(origin, shape)],
    )
    places = {dcp.metadata.MetadataIndex("w", origin): _StorageInfo(f"__{rank}_0.distcp", 0, 9)}
    return pickle.dumps(dcp.Metadata({"w": tensor}, storage_data=places))


def folders():
    plain = {f"{MODULE}.weight": ("F16", 16, 16), "lm_head.weight": ("F16", 8, 16)}
    model = {"config.json": packed(CONFIG), "model.safetensors": header(plain)}
    yield model | {"params.json": packed(PARAMS)}
    meta = {"layers.0.attention.wq.weight": ("F16", 16, 16)}
    yield {"params.json": packed(PARAMS), "consolidated.safetensors": header(meta)}
    lora = {f"{MODULE}.lora_A.weight": ("F32", 2, 16), f"{MODULE}.lora_B.weight": ("F32", 16, 2)}
    lora |= {"lm_head.weight": ("F32", 8, 16)}
    adapter = header({f"base_model.model.{name}": each for name, each in lora.items()})
    yield model | {"adapter_config.json": packed(LORA), "adapter_model.safetensors": adapter}
    for settings, parts in QUANTIZED:
        yield {
            "config.json": packed(CONFIG | {"quantization_config": settings}),
            "model.safetensors": header({f"{MODULE}.{leaf}": each for leaf, each in parts.items()}),
        }
    yield {
        f"shard-0000{rank + 1}-model-00001-of-00001.safetensors": header(
            {"w": ("F32", 2, 2)},
            DCP_SHARDING_INFO=json.dumps({"w": {"saved_offsets": [2 * rank, 0]}}),
        )
        for rank in range(2)
    }
    yield {f"__{rank}.metadata": metadata_of_rank(rank) for rank in range(2)}


def folder_seeds():
    def joined(files):
        return b"\n==>".join(name.encode() + b"\n" + text for name, text in files.items())

    for files in folders():
        if "params.json" in files:
            yield b"c" + joined(files)
        else:
            yield b"-" + joined(files | {"own.json": packed(ARCHITECTURE)})


def wire(*values):
    """As src/core/wire.h has it: a list is a vector, a tuple is Dims, and bytes are raw."""

    def encoded(value):
        if isinstance(value, tuple):
            return struct.pack(f"<B{len(value)}q", len(value), *value)
        if isinstance(value, str):
            return struct.pack("<Q", len(value)) + value.encode()
        return struct.pack("<Q", len(value)) + wire(*value) if isinstance(value, list) else value

    return b"".join(map(encoded, values))


def offers_seeds():
    def holding(origin, shape):
        float16, corner = bytes([9]), (0, 0)
        view = wire(corner, shape, bytes(8), (2 * shape[1], 2), float16)
        return wire([f"{MODULE}.weight"], (16, 16), [wire(origin, shape, corner)], view, b"\0")

    halves = [holding((0, 0), (8, 16)), holding((8, 0), (8, 16))]
    for holdings in halves, [*halves, holding((0, 4), (16, 4))]:
        for config in "", packed(CONFIG).decode():
            yield wire(holdings, "config.json", config, [], "", b"\0", "", b"\0")
