"""Single files from torch.save: its older forms, and what trainers put around the weights."""

import argparse
import os
import pickle
import random
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.command import run
from support.inspection import facts_of
from support.models import Llama

WEIGHTS = Llama(heads=2, kv_heads=2, layers=1).hf_tensors()
FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "plain"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


class Settings(dict):
    pass


class PythonTwoOrderedDict:
    def __reduce__(self):
        return OrderedDict, ([[name, tensor] for name, tensor in WEIGHTS.items()],)


@FORMS
@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict", "module"])
def test_training_state_is_skipped_unread(load, path, zipped, key):
    optimizer = {"state": {0: {"exp_avg": torch.ones(99)}}, "param_groups": [{"lr": 0.1}]}
    beside = {
        "optimizer": optimizer,
        "args": argparse.Namespace(dtype=torch.half, seen={1, 2}, big=2**80),
        "rng": (random.getstate(), np.random.RandomState(0).get_state(), torch.get_rng_state()),
    }
    torch.save({key: WEIGHTS} | beside, path, _use_new_zipfile_serialization=zipped)
    loaded = load(path)
    assert_ranks_hold(loaded.ranks, [WEIGHTS])
    assert loaded.report["bytes_read"] == byte_count(WEIGHTS)
    assert facts_of(path)["skipped"] == list(beside)


@pytest.mark.parametrize("saved", [Settings(WEIGHTS), PythonTwoOrderedDict()], ids=type)
def test_other_kinds_of_dict(load, path, saved):
    torch.save(saved, path)
    assert_ranks_hold(load(path).ranks, [WEIGHTS])


def test_weight_whose_name_only_starts_like_training_state(load, path):
    weights = {"optimizer_head.weight": torch.ones(2)}
    torch.save(weights, path)
    assert_ranks_hold(load(path).ranks, [weights])


@FORMS
def test_device_tags_are_ignored(load, path, monkeypatch, zipped):
    tags = iter(["cuda:0", "cuda:7"] * len(WEIGHTS))
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: next(tags))
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=zipped)
    assert b"cuda:7" in path.read_bytes()
    assert_ranks_hold(load(path).ranks, [WEIGHTS])


def test_plain_form_with_shared_storages(load, path):
    whole = torch.arange(24.0).reshape(4, 6)
    views = {"odd": torch.ones(3, dtype=torch.int8), "whole": whole, "part": whole[1:, ::2].t()}
    torch.save(views, path, _use_new_zipfile_serialization=False)
    assert_ranks_hold(load(path).ranks, [views])
    size = path.stat().st_size
    os.truncate(path, size - 1)
    run("inspect", path).failed(1, path.name, size, size - 1)


def repack(path, compression):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_zip64_fields(load, path, monkeypatch):
    torch.save(WEIGHTS, path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    repack(path, zipfile.ZIP_STORED)
    assert b"\xff" * 8 in path.read_bytes().partition(b"PK\x01\x02")[2]
    assert_ranks_hold(load(path).ranks, [WEIGHTS])


@pytest.mark.long
def test_tensor_past_four_gibibytes(load, path):
    # Untouched memory costs nothing, and the view keeps the load small.
    filler = torch.empty(2**32 + 64, dtype=torch.uint8)
    filler[-16:] = torch.arange(16)
    tensors = {"tail": filler[-16:], "after": torch.arange(5.0)}
    torch.save(tensors, path)
    assert_ranks_hold(load(path).ranks, [tensors])


def test_compressed_zip_says_what_to_do(path):
    torch.save(WEIGHTS, path)
    repack(path, zipfile.ZIP_DEFLATED)
    run("inspect", path).failed(1, path.name, "compressed", "save it again")


def test_whole_module_says_what_to_do(path):
    torch.save(torch.nn.Linear(2, 2), path)
    run("inspect", path).failed(1, "Linear", "state_dict()")


def test_sparse_tensor_is_named(path):
    torch.save({"the.tensor": torch.eye(3).to_sparse()}, path)
    run("inspect", path).failed(1, "the.tensor", "dense")


def test_pickle_over_the_limit(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps([None] * 1_600_000, protocol=2))
    run("inspect", path).failed(1, path.name, "limit")
