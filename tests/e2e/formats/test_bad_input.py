"""A damaged checkpoint ends the whole job with status 1 and one message that names the cause."""

import json
import os
import struct
import zipfile

import pytest

from support.checkpoints import (
    meta_shards,
    write_hf,
    write_meta,
    write_meta_shards,
    write_safetensors,
)
from support.command import run
from support.loading import try_load
from support.models import Llama

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"


@pytest.fixture(params=["safetensors", "meta"])
def shard(request, folder):
    """The second of a sound checkpoint's three files."""
    if request.param == "meta":
        return write_meta(folder, Llama(), 3) / "consolidated.01.pth"
    return write_hf(folder, Llama(), files=3) / "model-00002-of-00003.safetensors"


def test_missing_shard(folder, shard):
    shard.unlink()
    try_load(folder, ranks=3).failed(1, shard.name)


def test_short_shard(folder, shard):
    os.truncate(shard, shard.stat().st_size // 2)
    try_load(folder, ranks=3).failed(1, shard.name)
    run("inspect", folder).failed(1, shard.name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS_POINTER, "LFS"), ("<!DOCTYPE html><html>Not found</html>", "HTML"), ("", "empty")],
    ids=["pointer", "page", "nothing"],
)
def test_something_else_in_place_of_a_shard(folder, shard, content, cause):
    shard.write_text(content)
    try_load(folder, ranks=2).failed(1, shard.name, cause)


def test_dangling_link_is_named_with_its_target(folder, shard):
    shard.unlink()
    shard.symlink_to("../blobs/0123abcd")
    try_load(folder).failed(1, shard.name, "0123abcd")


def test_every_short_file_is_listed_with_both_sizes(folder):
    write_hf(folder, Llama(), files=3)
    words = []
    for path in sorted(folder.glob("*.safetensors"))[1:]:
        size = path.stat().st_size
        os.truncate(path, size - 1)
        words += [path.name, size, size - 1]
    try_load(folder, ranks=2).failed(1, *words)


def test_missing_last_meta_shard_shows_in_the_shapes(folder):
    (write_meta(folder, Llama(), 3) / "consolidated.02.pth").unlink()
    try_load(folder, ranks=2).failed(1, ".weight")


def test_tensor_absent_from_one_meta_shard(folder):
    model, name = Llama(), "layers.1.feed_forward.w2.weight"
    shards = meta_shards(model, 3)
    del shards[1][name]
    try_load(write_meta_shards(folder, shards, model.meta_params()), ranks=2).failed(1, name)


def test_shape_that_contradicts_the_config(folder):
    model, name = Llama(), "model.layers.1.mlp.up_proj.weight"
    tensors = model.hf_tensors()
    tensors[name] = tensors[name][:-12]
    try_load(write_safetensors(folder, tensors, model.hf_config()), ranks=2).failed(1, name)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_malformed_json(folder, name):
    (write_hf(folder, Llama(), files=3) / name).write_text('{\n  "key": ,\n}')
    try_load(folder, ranks=2).failed(1, name, "line 2")


def test_malformed_safetensors_header(tmp_path):
    entry = {"dtype": "F17", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"the.tensor": entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    try_load(path).failed(1, path.name, "the.tensor", "F17")


@pytest.mark.parametrize("entry", ["data.pkl", "data/0"])
def test_sound_zip_with_a_cut_entry(folder, entry):
    path = write_meta(folder, Llama(), 2) / "consolidated.01.pth"
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data[: len(data) // 2] if name.endswith(entry) else data)
    try_load(folder).failed(1, path.name)


def test_path_that_does_not_exist(folder):
    try_load(folder, ranks=2).failed(1, folder)


def test_parent_of_the_right_folder(tmp_path):
    write_hf(tmp_path / "the-model", Llama())
    try_load(tmp_path).failed(1, "model.safetensors", "the-model")
