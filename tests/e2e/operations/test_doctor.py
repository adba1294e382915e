"""`tpload doctor`, on jobs that are well and on jobs that are not."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from support.checkpoints import write_hf
from support.command import run
from support.devices import stand_in
from support.models import Llama
from support.spy import SPY

FIRST = "model-00001-of-00002.safetensors"


@pytest.fixture
def checkpoint(folder):
    return write_hf(folder, Llama(), files=2)


def doctor(*arguments, ranks=3, everyone=None, last=None, **run_options):
    """`everyone` is each rank's environment, and `last` what the last one has besides."""

    def environment(rank):
        return (everyone or {}) | (last or {} if rank == ranks - 1 else {})

    outcome = run(
        "doctor", "--json", *arguments, ranks=ranks, rank_environment=environment, **run_options
    )
    found = json.loads(outcome.stdout)
    assert found["ok"] == (outcome.status == 0)
    assert len(found["ranks"]) == ranks
    return outcome, found


def marked(found, key):
    return [rank["rank"] for rank in found["ranks"] if key in rank["marked"]]


def test_a_healthy_job(checkpoint, device):
    outcome = run(
        *("doctor", checkpoint, "--json", "--device", device.option),
        ranks=2,
        rank_environment=lambda rank: device.rank_environment(rank, 2),
    )
    found = json.loads(outcome.succeeded().stdout)
    assert (found["ok"], found["files"], found["transport"]) == (True, 2, device.transport)
    launcher = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, check=True)
    for rank in found["ranks"]:
        assert rank["host"] == socket.gethostname()
        assert rank["device"].startswith(device.option)
        assert rank["files_seen"] == 2
        assert re.search(r"\d+\.\d+\.\d+", launcher.stdout)[0] in rank["mpi"]
        assert min(rank["free_bytes"], rank["read_rate"], rank["exchange_rate"]) > 0
        for key in ["gpu", "gpu_uuid", "cuda", "nccl"]:
            assert (rank[key] is None) == (device.option == "cpu")


def test_a_lone_process_needs_no_checkpoint_and_hears_why_it_has_no_gpu():
    _, found = doctor(ranks=1, everyone={"CUDA_VISIBLE_DEVICES": ""})
    assert any("no rank has a GPU" in line and "NVIDIA" in line for line in found["warnings"])
    assert (found["ok"], found["files"], found["transport"]) == (True, None, "none")
    assert found["ranks"][0]["exchange_rate"] is None


def test_one_table_marks_the_rank_that_lacks_a_file(checkpoint, tmp_path):
    partial = shutil.copytree(checkpoint, tmp_path / "partial", ignore=lambda *_: [FIRST])
    paths = [checkpoint, partial]
    outcome = run("doctor", "--device", "cpu", ranks=2, rank_arguments=lambda rank: [paths[rank]])
    heading, *rows = outcome.succeeded().stdout.partition("\n\n")[0].splitlines()
    column = heading.index("files")
    assert [row[column : column + 8] for row in rows] == ["2 of 2  ", "1 of 2 *"]
    assert re.search(r"^\* rank 1 on .* files", outcome.stdout, re.MULTILINE)


def test_a_checkpoint_that_no_rank_has(tmp_path):
    outcome, found = doctor(tmp_path / "nowhere", "--device", "cpu", ranks=2)
    outcome.failed(1, "nowhere", "is missing")
    assert all(rank["exchange_rate"] > 0 for rank in found["ranks"])


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_stand_in_a_rank_without_a_gpu(checkpoint, device):
    blind = {"CUDA_VISIBLE_DEVICES": ""}
    cards = stand_in().environment
    outcome, found = doctor(checkpoint, "--device", device, everyone=cards, last=blind)
    outcome.failed(1, "rank 2", "CUDA_VISIBLE_DEVICES")
    assert marked(found, "gpu") == [2]
    assert [rank["device"] for rank in found["ranks"]] == ["cuda:0", "cuda:1", "cpu"]
    assert found["transport"] == "mpi"
    assert all(rank["read_rate"] and rank["exchange_rate"] for rank in found["ranks"])


def test_stand_in_two_ranks_on_a_card_and_little_memory():
    odd = {"CUDA_VISIBLE_DEVICES": "0", "TPLOAD_STAND_IN_MEMORY": 2**30}
    outcome, found = doctor(everyone=stand_in().environment, last=odd)
    outcome.failed(1, "rank 0", "rank 2", "share the GPU")
    assert marked(found, "gpu") == [0, 2]
    assert marked(found, "free_bytes") == [2]


def test_a_config_that_a_load_would_refuse(checkpoint):
    config = Llama().hf_config() | {"intermediate_size": 7}
    (checkpoint / "config.json").write_text(json.dumps(config))
    doctor(checkpoint, "--device", "cpu", ranks=1)[0].failed(1, "another model's")
    doctor(checkpoint, "--device", "cpu", "--model", "none", ranks=1)[0].succeeded()


def test_a_slow_disk_and_another_mpi(checkpoint):
    for path in checkpoint.iterdir():  # Or the healthy ranks' direct reads wait for the write-back.
        with path.open() as file:
            os.fsync(file)
    odd = SPY | {"SPY_DELAY": 2000, "SPY_MPI": "Open MPI v0.1"}
    outcome, found = doctor(checkpoint, "--device", "cpu", last=odd)
    outcome.succeeded()
    assert 2 in marked(found, "read_rate")
    assert marked(found, "mpi") == [2]


@pytest.mark.long
def test_a_slow_link_is_not_blamed_on_its_partners():
    tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    _, found = doctor("--device", "cpu", everyone=tcp, last=SPY | {"SPY_SEND_RATE": 8})
    assert marked(found, "exchange_rate") == [2]


def test_a_mount_that_does_not_answer(checkpoint):
    mute = SPY | {"SPY_MUTE": checkpoint}
    outcome, found = doctor(checkpoint, "--device", "cpu", "--timeout", 6, ranks=2, last=mute)
    outcome.failed(1, "rank 1", checkpoint, "no answer")
    assert marked(found, "files_seen") == [1]
    assert all(rank["exchange_rate"] > 0 for rank in found["ranks"])


@pytest.mark.long
def test_the_table_is_printed_though_a_rank_stops(checkpoint):
    stops = SPY | {"SPY_STOP": 1}
    outcome, found = doctor(checkpoint, "--device", "cpu", "--timeout", 3, last=stops)
    outcome.failed(1, "no answer from rank 2")
    assert all(rank["mpi"] for rank in found["ranks"])
