"""Writes checkpoints with torch.save and the safetensors library."""

import json

import torch
from safetensors.torch import save_file

from support.bits import byte_count

META_AXES = {"wq": 0, "wk": 0, "wv": 0, "wo": 1, "w1": 0, "w2": 1, "w3": 0, "output": 0}


def write_safetensors(folder, tensors, config=None, files=1):
    """A Hugging Face folder; with several files, tensors are dealt in turn and indexed."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    weight_map = {}
    for number in range(files):
        file = f"model-{number + 1:05}-of-{files:05}.safetensors"
        names = list(tensors)[number::files]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": byte_count(tensors)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_hf(folder, model, files=1):
    return write_safetensors(folder, model.hf_tensors(), model.hf_config(), files)


def meta_shards(model, count, embedding_axis=0, split=torch.chunk):
    """The embedding is cut by rows in Llama 3, and by columns in Llama 1 and 2."""
    axes = META_AXES | {"tok_embeddings": embedding_axis}
    shards = [{} for _ in range(count)]
    for name, whole in model.meta_tensors().items():
        axis = axes.get(name.split(".")[-2])
        parts = [whole] * count if axis is None else split(whole, count, axis)
        for shard, part in zip(shards, parts, strict=True):
            shard[name] = part.clone(memory_format=torch.contiguous_format)
    return shards


def write_meta_shards(folder, shards, params, **save_options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    for number, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{number:02}.pth", **save_options)
    return folder


def write_meta(folder, model, count, **shard_options):
    shards = meta_shards(model, count, **shard_options)
    return write_meta_shards(folder, shards, model.meta_params())
