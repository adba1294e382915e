"""tpload inspect."""

import json
import re
from pathlib import Path

import torch

from support.bits import byte_count
from support.checkpoints import META_AXES, write_hf, write_meta, write_safetensors
from support.command import WARNING, run
from support.models import Llama


def inspect(checkpoint):
    facts = json.loads(run("inspect", checkpoint, "--json").succeeded().stdout)
    return facts, {tensor["name"]: tensor for tensor in facts["tensors"]}


def shapes_of(described):
    return {name: torch.Size(tensor["shape"]) for name, tensor in described.items()}


def test_hugging_face_folder(folder):
    model, leftover = Llama(tied=True), "model.layers.0.self_attn.rotary_emb.inv_freq"
    tensors = model.hf_tensors()
    del tensors["model.norm.weight"]
    write_safetensors(folder, tensors | {leftover: torch.ones(2)}, model.hf_config(), files=3)

    facts, described = inspect(folder)
    assert (facts["format"], facts["layout"]) == ("safetensors", "hf")
    assert (facts["architecture"], facts["dtype"], facts["shards"]) == ("llama", "bfloat16", 1)
    assert facts["bytes"] == byte_count(tensors)
    assert {Path(file["path"]).name: file["bytes"] for file in facts["files"]} == {
        path.name: path.stat().st_size for path in folder.glob("*.safetensors")
    }
    assert shapes_of(described) == {name: tensor.shape for name, tensor in tensors.items()}
    assert described["model.embed_tokens.weight"]["tied"] == ["lm_head.weight"]
    assert facts["skipped"] == [leftover]
    assert facts["missing"] == ["model.norm.weight"]
    assert facts["tp_sizes"] == [1, 2, 3, 4, 6, 12, 24]


def test_meta_folder_shows_whole_shapes(folder):
    model = Llama()
    facts, described = inspect(write_meta(folder, model, 3))
    assert (facts["format"], facts["layout"], facts["shards"]) == ("meta", "meta", 3)
    assert shapes_of(described) == {name: t.shape for name, t in model.meta_tensors().items()}
    for name, tensor in described.items():
        axis = (META_AXES | {"tok_embeddings": 0}).get(name.split(".")[-2])
        assert (tensor["dtype"], tensor["split_axis"]) == ("bfloat16", axis), name
        assert axis is None or tensor["pieces"] == 3, name


def test_lone_torch_file(tmp_path):
    torch.save({"counts": torch.arange(6).reshape(2, 3)}, tmp_path / "weights.pth")
    facts, described = inspect(tmp_path / "weights.pth")
    assert (facts["format"], facts["architecture"], facts["tp_sizes"]) == ("torch", None, [1])
    assert (described["counts"]["dtype"], described["counts"]["shape"]) == ("int64", [2, 3])


def test_saved_folder_shows_unpadded_shapes(load, folder):
    model = Llama()
    facts, described = inspect(load(write_hf(folder, model), ranks=3).folder)
    assert (facts["format"], facts["shards"]) == ("tpload", 3)
    assert shapes_of(described) == {name: t.shape for name, t in model.hf_tensors().items()}


def test_text_for_people(folder):
    text = run("inspect", write_hf(folder, Llama())).succeeded().stdout
    for word in ["llama", "safetensors", "bfloat16"]:
        assert word in text


def test_warns_as_a_load_does(folder):
    tensors = Llama().hf_tensors()
    write_safetensors(folder, tensors, Llama().hf_config())
    assert WARNING not in run("inspect", folder).succeeded().stderr

    tensors["model.norm.weight"] = torch.ones(3)
    write_safetensors(folder, tensors, Llama().hf_config() | {"model_type": "granite"})
    (folder / "adapter_model.safetensors").touch()
    warnings = run("inspect", folder).succeeded().stderr
    for words in ["'granite' does not fit", "'model.norm.weight'", "--adapter"]:
        assert words in warnings


def test_loads_no_torch_mpi_or_cuda_library(folder):
    write_hf(folder, Llama())
    outcome = run("inspect", folder, rank_environment=lambda rank: {"LD_DEBUG": "files"})
    libraries = {
        Path(file).name for file in re.findall(r"file=(.+?) \[", outcome.succeeded().stderr)
    }
    assert "libc.so.6" in libraries
    assert [name for name in libraries if re.search("torch|c10|mpi|cuda|nccl", name)] == []
