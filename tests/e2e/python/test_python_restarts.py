"""Ranks that are started again on a store that has outlived them, as under torchrun."""

import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import tpload
from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.faults import wait_for
from support.models import Llama
from support.programs import output_of, torchrun
from support.reference import slices

MODEL = Llama(layers=1)
OPTIONS = {"device": "cpu", "exchange": "always", "timeout": 20}


def assert_loads(folder, rank, group=None, **options):
    weights = tpload.load(folder, group=group, **OPTIONS | options)
    assert_ranks_hold([dict(weights)], [slices(MODEL.hf_tensors(), MODEL, 2)[rank]])


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def attempt(store_file, work):
    """The exit codes of two new processes on the store."""

    def run_rank(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(store_file), -1)
        store.set_timeout(timedelta(seconds=60))
        work(rank, dist.ProcessGroup(store, rank, 2))

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    return [rank.exitcode for rank in ranks]


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("loads_before", [0, 1])
def test_the_attempt_after_a_death_loads(folder, tmp_path, absent, loads_before):
    write_hf(folder, MODEL)
    begun = tmp_path / "begun"

    def dying(rank, group):
        for _ in range(loads_before):
            assert_loads(folder, rank, group)
        calls = []

        def die_while_waiting(progress):
            calls.append(progress)
            if len(calls) == 2:
                die()

        if rank == absent:
            die()
        assert_loads(folder, rank, group, on_progress=die_while_waiting)

    def living(rank, group):
        # The rank that was absent finds all that the other left for it, and nothing new.
        if rank != absent:
            wait_for(begun.exists, "the other rank")
        assert_loads(folder, rank, group, on_progress=lambda progress: begun.touch())

    assert attempt(tmp_path / "store", dying) == [-signal.SIGKILL] * 2
    assert attempt(tmp_path / "store", living) == [0, 0]
    keys = dist.FileStore(str(tmp_path / "store"), -1).list_keys()
    assert [key for key in keys if "tpload" in key] == ["tpload/attempt"]


@pytest.mark.long
def test_torchrun_restarts_the_ranks(folder, tmp_path):
    write_hf(folder, MODEL)
    ranks = [*torchrun(2), "--max-restarts", 1, "-m", "python.test_python_restarts"]
    output_of(*ranks, folder, tmp_path, cwd=Path(__file__).parents[1])
    assert sorted(path.name for path in tmp_path.glob("loaded-*")) == ["loaded-1-0", "loaded-1-1"]


def under_torchrun(folder, scratch):
    restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    store, _, size = next(dist.rendezvous("env://"))
    group = dist.ProcessGroup(store, rank, size)
    if (restarts, rank) == (0, 1):
        wait_for((scratch / "begun").exists, "rank 0")
        die()
    assert_loads(folder, rank, group, on_progress=lambda progress: (scratch / "begun").touch())
    (scratch / f"loaded-{restarts}-{rank}").touch()


if __name__ == "__main__":
    under_torchrun(*map(Path, sys.argv[1:]))
