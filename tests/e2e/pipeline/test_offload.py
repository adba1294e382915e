"""An offload folder holds whole files that its index lists, and nothing else."""

import resource

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.command import run
from support.models import random_tensors
from support.planning import read_offloaded
from support.resharding import contents, faulty


def offload(folder, to, *options, **run_options):
    on_disk = ("--device", "cpu", "--device-map", '{"": "disk"}', "--offload-dir", to)
    return run("load", folder, *on_disk, *options, **run_options)


def test_more_tensors_than_a_process_may_open_files(folder, tmp_path):
    tensors = random_tensors({f"t{i}": (i % 7, 3) for i in range(200)}, torch.float32)
    write_safetensors(folder, tensors)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
    try:
        offload(folder, tmp_path / "offload").succeeded()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    empty = [name for name, tensor in tensors.items() if tensor.numel() == 0]
    assert [(tmp_path / "offload" / f"{name}.dat").read_bytes() for name in empty] == [b""] * 29
    for name in tensors.keys() - empty:
        written = bytearray((tmp_path / "offload" / f"{name}.dat").read_bytes())
        assert torch.equal(torch.frombuffer(written, dtype=torch.float32), tensors[name].flatten())


def test_accelerate_reads_every_dtype(folder, tmp_path):
    pytest.importorskip("accelerate", "1.15", reason="earlier versions cannot offload fp8")
    eight_bits = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
    names = ["bool", "complex64", "bfloat16", "float16", "float32", "float64"]
    names += [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]
    names += [f"float8_{kind}" for kind in eight_bits]
    tensors = {name: torch.arange(6.0).reshape(2, 3).to(getattr(torch, name)) for name in names}
    tensors["scalar"] = torch.tensor(1.5).to(torch.float8_e4m3fn)
    write_safetensors(folder, tensors)
    as_stored = [f"--keep-stored={name}" for name in ["bfloat16", "float16", "float32", "float64"]]
    offload(folder, tmp_path / "offload", *as_stored).succeeded()
    assert_ranks_hold([read_offloaded(tmp_path / "offload")], [tensors])


@pytest.mark.parametrize(("room", "left"), [(0, {}), (500_000, {"index.json": b"{}\n"})])
def test_a_full_disk_leaves_no_unlisted_file(folder, tmp_path, room, left):
    tensors = random_tensors({"small": (5, 3), "large": (1000, 300)}, torch.float32)
    write_safetensors(folder, tensors)
    to, full = tmp_path / "offload", faulty("disk", disk_bytes=room)
    offload(folder, to, "--staging", "1MiB", rank_environment=full).failed(1, to, "No space")
    assert contents(to) == left
    offload(folder, to, "--staging", "1MiB").succeeded()
    assert_ranks_hold([read_offloaded(to)], [tensors])


@pytest.mark.parametrize("name", ["../up", "{folder}/absolute", "cut\0short", "two\nlines"])
def test_a_name_that_is_no_file_name_writes_nothing(folder, tmp_path, name):
    write_safetensors(folder, {name.format(folder=tmp_path): torch.ones(2)})
    before = contents(tmp_path)
    offload(folder, tmp_path / "offload").failed(2, "unfit for a file")
    assert contents(tmp_path) == before
