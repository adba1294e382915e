"""Files are opened more than once: there may be too many to hold, and a mount may forget them."""

import os

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.command import BUILD, execute, run
from support.models import random_tensors
from support.programs import mpirun
from support.resharding import faulty, read_hf
from support.saved import read_ranks

TENSORS = random_tensors({f"t{i}": (64, 64) for i in range(240)}, torch.float32)


@pytest.fixture
def source(folder):
    return write_safetensors(folder, TENSORS, files=180)


def run_limited(*arguments, limit=128, launcher=()):
    command = [*launcher, "prlimit", f"--nofile={limit}", BUILD / "tpload", *arguments]
    return execute(command, os.environ, 120).succeeded()


@pytest.mark.parametrize("ranks", [1, 2])
def test_direct_reads(source, tmp_path, ranks):
    options = ("--device", "cpu", "--io", "direct", "--dp", ranks, "--save", tmp_path / "out")
    run_limited("load", source, *options, launcher=mpirun(ranks) if ranks > 1 else ())
    assert_ranks_hold(read_ranks(tmp_path / "out"), [TENSORS] * ranks)


def test_reshard_and_verify(source, tmp_path):
    out = tmp_path / "out"
    run_limited("reshard", source, out, "--io", "direct", "--to", "hf", "--max-shard-size", "16KiB")
    assert len(list(out.glob("*.safetensors"))) == len(TENSORS)
    assert_ranks_hold([read_hf(out)], [TENSORS])
    run_limited("verify", source, out, "--io", "direct")


def test_more_threads_than_descriptors(source, tmp_path):
    options = ("--device", "cpu", "--io", "direct", "--threads", 64, "--save", tmp_path / "out")
    run_limited("load", source, *options, limit=32)
    assert_ranks_hold(read_ranks(tmp_path / "out"), [TENSORS])


def test_doctor(source):
    assert "/s" in run_limited("doctor", source, "--device", "cpu").stdout


def test_a_new_inode_number_is_a_change_only_where_numbers_last(source, tmp_path):
    fuse, ext4 = 0x65735546, 0xEF53
    load = ("load", source, "--device", "cpu", "--save", tmp_path / "out")
    run(*load, rank_environment=faulty("inodes", file_system=ext4)).failed(1, "changed after")
    run(*load, rank_environment=faulty("inodes", file_system=fuse)).succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "out"), [TENSORS])
