"""Two hosts of two ranks, played by ranks that are each given their host's folder."""

import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from support.adapters import factors, product_of, write_adapter
from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.faults import HOST
from support.gloo import on_gloo_ranks
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks
from support.spy import SPY, events_in

MODEL = Llama()
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def disks(tmp_path):
    first = write_hf(tmp_path / "disk0" / "model", MODEL, files=2)
    return first, shutil.copytree(first, tmp_path / "disk1" / "model")


def load_from(disks, *options, logs=None):
    return run(
        *("load", "--device", "cpu", *options),
        ranks=4,
        rank_arguments=lambda rank: [disks[rank // 2]],
        rank_environment=lambda rank: SPY | {"SPY_LOG": logs / f"{rank}.log"} if logs else {},
    )


def mounted_twice(folder, scratch):
    """Shared storage: each host has its own path to the same files."""
    (scratch / "mount").symlink_to(folder)
    return folder, scratch / "mount"


def reads_by_rank(logs, of_weights):
    """Headers are read on the calling thread, and weights on the readers."""
    return [
        [
            read
            for read in events_in(logs / f"{rank}.log", "read")
            if read.on_main_thread != of_weights and read.path.suffix == ".safetensors"
        ]
        for rank in range(4)
    ]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    model = Llama(head_dim=64, layers=1)
    tensors = model.hf_tensors()
    folder = write_safetensors(tmp_path_factory.mktemp("large"), tensors, model.hf_config(), 2)
    return folder, byte_count(tensors)


@pytest.mark.parametrize("mesh", [("--tp", 4), ("--tp", 2, "--dp", 2), ("--dp", 4)], ids=str)
def test_shared_storage_is_read_once_in_long_runs_by_both_hosts(tmp_path, large, mesh):
    folder, total = large
    # A network file system is read as --io buffered reads.
    options = [*mesh, "--io", "buffered", "--report", tmp_path / "report.json"]
    load_from(mounted_twice(folder, tmp_path), *options, logs=tmp_path).succeeded()
    by_rank = reads_by_rank(tmp_path, of_weights=True)
    reads = list(itertools.chain(*by_rank))
    # A rank reads through a short gap between two of its parts, rather than ask twice.
    assert total <= sum(read.size for read in reads) < 1.01 * total
    assert sum(read.size for read in reads if read.size >= 2**19) > 0.95 * total
    first_host = sum(read.size for read in by_rank[0] + by_rank[1])
    assert abs(first_host - total / 2) <= 4 * 2**20  # The most that one read covers.
    ranks = json.loads((tmp_path / "report.json").read_text())["ranks"]
    assert sum(rank["bytes_read"] for rank in ranks) == total
    replicas = sum(rank["bytes_placed"] for rank in ranks) // total
    assert sum(rank["bytes_sent"] for rank in ranks) >= (replicas - 1) * total


@pytest.mark.parametrize("storage", ["shared", "local"])
def test_a_header_is_read_once_for_each_copy(tmp_path, disks, storage):
    hosts = mounted_twice(disks[0], tmp_path) if storage == "shared" else disks
    load_from(hosts, logs=tmp_path).succeeded()
    readers = Counter()
    for reads in reads_by_rank(tmp_path, of_weights=False):
        readers.update({read.path for read in reads})
    copies = {(host / name).resolve() for host in hosts for name in (FIRST, SECOND)}
    assert readers == dict.fromkeys(copies, 1)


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
    message = load_from(disks, "--exchange", "never").failed(1, disks[1] / FIRST, "--exchange")
    assert message.startswith(("rank 2 ", "rank 3 "))


def test_a_diff_is_added_by_the_ranks_that_see_it(tmp_path, disks):
    base = MODEL.hf_tensors()
    diff = {name: (tensor * 0.013).float() for name, tensor in base.items()}
    (overlay := disks[0].parent / "diff").mkdir()
    torch.save(diff, overlay / "consolidated.00-of-01.model-diff.pth")
    load_from(disks, "--overlay", overlay, "--save", tmp_path / "saved").succeeded()
    sums = {name: base[name].float() + diff[name] for name in base}
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(sums, MODEL, 4, dtype=MODEL.dtype))
    (disks[0] / FIRST).unlink()
    load_from(disks, "--overlay", overlay).failed(1, "model-diff.pth", "is missing on this host")


def test_an_adapter_is_merged_by_the_ranks_that_see_it(tmp_path, disks):
    lora = factors("lm_head", (MODEL.vocabulary, MODEL.hidden))
    adapter = write_adapter(disks[0].parent / "adapter", lora)
    load_from(disks, "--adapter", adapter, "--save", tmp_path / "saved").succeeded()
    merged = MODEL.hf_tensors()
    merged["lm_head.weight"] += product_of(lora, "lm_head")
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(merged, MODEL, 4))


def save_rows(folder):
    mesh = init_device_mesh("cpu", (2,))
    tensors = {
        name: distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
        for name, whole in MODEL.hf_tensors().items()
    }
    dcp.save(tensors, checkpoint_id=folder)


def test_only_the_first_host_has_the_metadata_and_each_its_own_data(tmp_path):
    disks = [tmp_path / "disk0", tmp_path / "disk1"]
    on_gloo_ranks(2, save_rows, disks[0])
    (disks[0] / "config.json").write_text(json.dumps(MODEL.hf_config()))
    disks[1].mkdir()
    data = (disks[0] / "__1_0.distcp").rename(disks[1] / "__1_0.distcp")
    load_from(disks, "--save", tmp_path / "saved").succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 4))
    data.unlink()
    load_from(disks).failed(1, data.name, "no host of the job has it")


def test_hosts_may_list_their_copies_in_different_orders(tmp_path, disks):
    # tmpfs lists a folder by the age of its files.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        hosts = [Path(memory) / "forwards", Path(memory) / "backwards"]
        for host, backwards in zip(hosts, [False, True], strict=True):
            host.mkdir()
            for name in sorted([FIRST, SECOND, "config.json"], reverse=backwards):
                shutil.copy(disks[0] / name, host)
        if len({tuple(entry.name for entry in os.scandir(host)) for host in hosts}) == 1:
            pytest.skip("/dev/shm lists both folders in one order")
        load_from(hosts, "--save", tmp_path / "saved").succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 4))


@pytest.mark.parametrize("change", [torch.neg, torch.Tensor.half], ids=["weights", "headers"])
def test_another_revision_is_refused_before_any_weight_moves(tmp_path, disks, change):
    tensors = {name: change(whole) for name, whole in MODEL.hf_tensors().items()}
    write_safetensors(disks[1], tensors, MODEL.hf_config(), files=2)
    load_from(disks, logs=tmp_path).failed(1, FIRST, "differs between rank 0", "rank 2")
    assert not any(reads_by_rank(tmp_path, of_weights=True))


def as_one_file(folder, tensors):
    return write_safetensors(folder, tensors), "model.safetensors"


def as_pickle(folder, tensors):
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder, "pytorch_model.bin"


def as_unindexed_shards(folder, tensors):
    write_safetensors(folder, tensors, files=3)
    (folder / "model.safetensors.index.json").unlink()
    return folder, "model-00001-of-00003.safetensors"


def as_named_file(folder, tensors):
    return write_safetensors(folder, tensors) / "model.safetensors", "a file"


@pytest.mark.parametrize("write", [as_one_file, as_pickle, as_unindexed_shards, as_named_file])
def test_another_model_under_other_names_is_refused(tmp_path, disks, write):
    (other := tmp_path / "other").mkdir()
    given, seen = write(other, {name: -whole for name, whole in MODEL.hf_tensors().items()})
    outcome = load_from([disks[0], given], "--verify")
    outcome.failed(1, "different checkpoints", f"rank 2 on {HOST} sees {seen}", "rank 0")


def test_an_overlay_that_differs_between_the_hosts_is_refused(disks):
    overlays = [disk.parent / "overlay" for disk in disks]
    for overlay, write in zip(overlays, [as_one_file, as_pickle], strict=True):
        overlay.mkdir()
        write(overlay, MODEL.hf_tensors())
    load_from(disks, "--overlay", overlays[0]).failed(1, "--overlay", "different checkpoints")


def test_a_host_may_hold_other_weights_beside_its_part(tmp_path, disks):
    (disks[1] / FIRST).unlink()
    (disks[1] / "model.safetensors.index.json").unlink()
    as_pickle(disks[1], {name: -whole for name, whole in MODEL.hf_tensors().items()})
    load_from(disks, "--save", tmp_path / "saved").succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 4))


def test_another_config_is_refused(disks):
    (disks[1] / "config.json").write_text(
        json.dumps(MODEL.hf_config() | {"torch_dtype": "float16"})
    )
    load_from(disks).failed(1, "config.json", "differs between rank 0", "rank 2")


@pytest.mark.parametrize("only_copy", [False, True])
def test_a_short_copy_is_named_with_its_rank(disks, only_copy):
    if only_copy:
        (disks[0] / SECOND).unlink()
    (disks[1] / SECOND).write_bytes((disks[1] / SECOND).read_bytes()[:-1])
    load_from(disks).failed(1, SECOND, "rank 2", "cut short")


def test_options_that_differ_are_named(disks):
    outcome = run(
        "load", disks[0], ranks=2, rank_arguments=lambda rank: ["--dtype", ["fp16", "bf16"][rank]]
    )
    outcome.failed(2, "--dtype 'fp16'", "rank 1", "--dtype 'bf16'")


def test_commands_that_differ_are_named(disks):
    outcome = run(ranks=2, rank_arguments=lambda rank: [["load", "verify"][rank], disks[0]])
    outcome.failed(2, f"rank 0 on {HOST} is in 'load'", f"rank 1 on {HOST} is in 'verify'")
