"""Writes the fuzzers' first inputs, a folder for each, with the formats' real writers."""

import argparse
import collections
import io
import json
import pickle
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from model_seeds import folder_seeds, offers_seeds, settings_seeds
from remote_seeds import remote_seeds

ROOT = Path(__file__).parents[2]
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "vocab_size": 32}


def safetensors_seeds():
    dtypes = torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    for shape in (), (0, 2), (2, 3):
        tensors = {f"a.{dtype}": torch.zeros(shape, dtype=dtype) for dtype in dtypes}
        yield safetensors.torch.save(tensors, {"format": "pt"})
    packed = torch.zeros(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    yield safetensors.torch.save({"é\n": packed})


def saved_objects():
    base = torch.arange(12.0).reshape(3, 4)
    yield base
    yield {"t": base.T, "part": base[1:, ::2], "wide": base[0].expand(2, 4), "none": base[:0]}
    yield {"model": torch.nn.Linear(2, 2).state_dict(), "optimizer": {0: [1.5, {2}, b"x", 2**70]}}
    yield collections.OrderedDict(p=torch.nn.Parameter(base), q=base.to(torch.float8_e5m2))
    for options in {}, {"swiglu": True, "num_experts": 2, "use_rope_scaling": True}:
        args = argparse.Namespace(**SIZES, **options, num_layers=2, params_dtype=torch.half)
        args.make_vocab_size_divisible_by = args.tensor_model_parallel_size = 2
        names = "experts.linear_fc1.weight1", "experts.local_experts.0.linear_fc1.weight"
        model = {f"decoder.layers.0.mlp.{name}": base for name in names}
        yield {"args": args, "checkpoint_version": 3.0, "iteration": 7, "model": model}


def torch_saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def torch_save_seeds():
    for value in saved_objects():
        yield torch_saved(value)
        yield torch_saved(value, _use_new_zipfile_serialization=False)
    # With so low a threshold, Python's writer uses the zip64 fields of a huge file.
    source, buffer = zipfile.ZipFile(io.BytesIO(torch_saved(torch.ones(2)))), io.BytesIO()
    usual, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 1
    with zipfile.ZipFile(buffer, "w") as wide:
        for name in source.namelist():
            with wide.open(name, "w", force_zip64=True) as member:
                member.write(source.read(name))
    zipfile.ZIP64_LIMIT = usual
    yield buffer.getvalue()


def pickle_seeds():
    for value in saved_objects():
        for protocol in 2, 5:
            archive = zipfile.ZipFile(io.BytesIO(torch_saved(value, pickle_protocol=protocol)))
            yield archive.read("archive/data.pkl")
    with tempfile.TemporaryDirectory() as folder:
        state = {"app": {"model": {"w": torch.ones(4, 2)}, "optim": {"step": 1}}}
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        yield Path(folder, ".metadata").read_bytes()
        metadata = dcp.FileSystemReader(folder).read_metadata()
    place = metadata.storage_data[dcp.metadata.MetadataIndex("app.model.w", (0, 0))]
    metadata.storage_data[dcp.metadata.MetadataIndex("app.model.w", (2, 0))] = place
    metadata.state_dict_metadata["app.model.w"].chunks = [
        dcp.ChunkStorageMetadata(torch.Size((row, 0)), torch.Size((2, 2))) for row in (0, 2)
    ]
    yield pickle.dumps(metadata)


def json_seeds():
    """The first byte of each tells the fuzzer what it is."""
    index = json.dumps({"metadata": {"x": [float("nan")]}, "weight_map": {"a": "b", "é": "./c/d"}})
    yield from (b"i" + index.encode(encoding) for encoding in ("utf-8-sig", "utf-16"))
    yield b"m" + (ROOT / "tests/verify/saved-v1/tpload.json").read_bytes()
    yield from (b"s1.5GiB", b"s80 Gb", b'{"model": 0, "lm_head": "cpu", "a": "cuda:1"}')
    for path in sorted(ROOT.glob("configs/*.json")):
        architecture = json.loads(path.read_text())
        yield b"a" + json.dumps(architecture, separators=(",", ":")).encode()
        expressions = [str(size) for size in architecture.get("sizes", {}).values()]
        yield from (b"e" + expression.encode() for expression in expressions)
        config = dict.fromkeys(re.findall(r"[a-z]+_[a-z_]+", " ".join(expressions)), 2)
        config |= SIZES | {"model_type": path.stem, "num_hidden_layers": 2, "dtype": "float16"}
        yield b"c" + json.dumps(config).encode()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is")
    of_files = safetensors_seeds, pickle_seeds, torch_save_seeds, json_seeds
    for seeds in *of_files, settings_seeds, folder_seeds, offers_seeds, remote_seeds:
        folder = Path(sys.argv[1], seeds.__name__.removesuffix("_seeds"))
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
