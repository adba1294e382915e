"""Jobs that strain memory, staging or a slow file system."""

import json
import os
import shutil

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.faults import Fault, inject
from support.models import Llama
from support.saved import read_ranks

MIB = 2**20
COLUMN_CUT = "model.layers.0.mlp.down_proj.weight"
SLOW_READS = [Fault("read", "slow", rank) for rank in range(4)]


def config_of_column_cut(rows, columns):
    return Llama(heads=8, kv_heads=8, head_dim=rows // 8, layers=1).hf_config() | {
        "intermediate_size": columns
    }


def write_zeros(folder, rows, columns):
    """One bf16 tensor that is cut by columns, in a file that takes no room."""
    size = 2 * rows * columns
    entry = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [0, size]}
    header = json.dumps({COLUMN_CUT: entry}).encode().ljust(504)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_of_column_cut(rows, columns)))
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / "model.safetensors", 8 + len(header) + size)
    return folder


def load_slowly(source, tmp_path, *options):
    path = tmp_path / "report.json"
    trial = inject(SLOW_READS, "load", source, "--report", path, *options, ranks=4, census=True)
    trial.outcome.succeeded()
    return trial, json.loads(path.read_text())


@pytest.mark.long
@pytest.mark.parametrize("options", [(), ("--threads", 64), ("--io", "cached"), ("--io", "direct")])
def test_memory_stays_within_the_staging_whatever_the_file(tmp_path, options):
    def overhead(name, rows, columns):
        source = write_zeros(tmp_path / name, rows, columns)
        _, report = load_slowly(source, tmp_path, "--staging", "64MiB", *options)
        return max(rank["peak_rss"] - rank["bytes_placed"] for rank in report["ranks"])

    # Its columns are so narrow that they are exchanged, even from the page cache. Huge pages round
    # the tensor and the buffers up, and MPI has buffers of its own.
    assert overhead("2GiB", 2**17, 2**13) < overhead("tiny", 64, 64) + (64 + 16) * MIB


@pytest.mark.long
def test_many_small_tensors_give_the_same_bits_every_time(load, folder, device):
    values = torch.arange(20_000 * 300, dtype=torch.int32).split(300)
    tensors = {f"t{i}": part[: 1 + i % 300].clone() for i, part in enumerate(values)}
    write_safetensors(folder, tensors)
    options = ("--staging", "1MiB", "--dp", 2, "--exchange", "always", "--threads", 4)
    first = load(folder, *options, ranks=2, device=device)
    assert_ranks_hold(first.ranks, [tensors] * 2)
    for _ in range(19):
        again = first.folder.with_name("again")
        inject(
            [], "load", folder, *options, "--save", again, ranks=2, device=device
        ).outcome.succeeded()
        for path in first.folder.glob("*.safetensors"):
            assert (again / path.name).read_bytes() == path.read_bytes()
        shutil.rmtree(again)


@pytest.mark.parametrize(
    ("rows", "exchange"),
    [
        (512, "auto"),
        *(pytest.param(8192, how, marks=pytest.mark.long) for how in ["auto", "never"]),
    ],
)
def test_columns_on_a_slow_file_system_take_few_large_reads(folder, tmp_path, rows, exchange):
    whole = torch.arange(rows * 2**13, dtype=torch.int32).view(torch.bfloat16).reshape(rows, -1)
    write_safetensors(folder, {COLUMN_CUT: whole}, config_of_column_cut(*whole.shape))
    trial, report = load_slowly(
        folder, tmp_path, "--exchange", exchange, "--save", tmp_path / "out"
    )
    assert trial.fired
    assert report["read_calls"] == sum(log.calls["read"] for log in trial.logs)
    assert report["bytes_from_storage"] / report["read_calls"] >= MIB
    parts = [{COLUMN_CUT: part.contiguous()} for part in whole.chunk(4, dim=1)]
    assert_ranks_hold(read_ranks(tmp_path / "out"), parts)
    shutil.rmtree(tmp_path)
