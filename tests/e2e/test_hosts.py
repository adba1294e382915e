"""Hosts with their own disks, played by ranks that are each given their own folder."""

import shutil

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama()
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def disks(tmp_path):
    first = write_hf(tmp_path / "disk0" / "model", MODEL, files=2)
    return first, shutil.copytree(first, tmp_path / "disk1" / "model")


def load_from(disks, *options):
    return run(
        "load", "--device", "cpu", *options, ranks=4, rank_arguments=lambda rank: [disks[rank // 2]]
    )


@pytest.mark.parametrize(
    "lacking",
    [
        ([], []),
        ([SECOND], [FIRST, "config.json", "model.safetensors.index.json"]),
        (None, []),
        ([], None),
    ],
    ids=["full copies", "a file each", "only the second host", "only the first host"],
)
def test_ranks_read_for_those_that_lack_a_file(tmp_path, disks, lacking):
    for disk, names in zip(disks, lacking, strict=True):
        if names is None:
            shutil.rmtree(disk)
        for name in names or []:
            (disk / name).unlink()
    load_from(disks, "--save", tmp_path / "saved").succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 4))


def test_without_the_exchange_a_rank_needs_its_own_files(disks):
    (disks[1] / FIRST).unlink()
    load_from(disks, "--exchange", "never").failed(1, "rank 2", disks[1] / FIRST, "--exchange")


def test_another_revision_with_equal_headers_is_refused(disks):
    tensors = {name: -whole for name, whole in MODEL.hf_tensors().items()}
    write_safetensors(disks[1], tensors, MODEL.hf_config(), files=2)
    load_from(disks).failed(1, FIRST, "differs between rank 0", "rank 2")


def test_a_short_copy_is_named_with_its_rank(disks):
    (disks[1] / SECOND).write_bytes((disks[1] / SECOND).read_bytes()[:-1])
    load_from(disks).failed(1, SECOND, "rank 2", "cut short")


def test_options_that_differ_are_named(disks):
    outcome = run(
        "load", disks[0], ranks=2, rank_arguments=lambda rank: ["--dtype", ["fp16", "bf16"][rank]]
    )
    outcome.failed(2, "--dtype 'fp16'", "rank 1", "--dtype 'bf16'")
