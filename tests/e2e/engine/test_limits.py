"""A rank keeps to the CPUs and the memory that the job was given."""

import json
import os

import pytest

from support.bits import byte_count
from support.checkpoints import write_hf
from support.command import BUILD, WARNING, execute, run
from support.devices import stand_in
from support.models import Llama
from support.programs import mpirun
from support.spy import events_in, machine_with

MODEL = Llama(head_dim=16)
CPUS = sorted(os.sched_getaffinity(0))
MADV_POPULATE_WRITE = 23  # How pinned pages are first touched.
NEAR_CARD_0 = "/sys/bus/pci/devices/fffe:00:00.0/local_cpulist"  # The stand-in's first card.

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def checkpoint(folder):
    return write_hf(folder, MODEL)


def pinned_to(cpus, *command, environment, launcher=()):
    taskset = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
    settings = [f"{name}={value}" for name, value in environment.items()]
    return execute([*launcher, *taskset, "env", *settings, *command], os.environ, 120)


@needs_two_cpus
@pytest.mark.parametrize("case", ["overlap", "no overlap"])
def test_stand_in_readers_and_staging_stay_near_the_gpu(checkpoint, tmp_path, case):
    allowed = set(CPUS[:2])
    local = f"{CPUS[1]},1000-1003" if case == "overlap" else "1000-1003"
    log = tmp_path / "log"
    environment = machine_with(tmp_path, {NEAR_CARD_0: local}) | {"SPY_LOG": log}
    load = [BUILD / "tpload", "load", checkpoint]
    pinned_to(allowed, *load, environment=stand_in().environment | environment).succeeded()
    near = {CPUS[1]} if case == "overlap" else allowed
    weights = [read for read in events_in(log, "read") if not read.on_main_thread]
    assert {frozenset(read.cpus) for read in weights} == {frozenset(near)}
    touches = [call for call in events_in(log, "madvise") if call.offset == MADV_POPULATE_WRITE]
    assert {frozenset(call.cpus) for call in touches} == {frozenset(near)}
    assert [event.cpus for event in events_in(log, "exit")] == [allowed]


@needs_two_cpus
def test_a_one_core_binding_gets_one_hint(checkpoint):
    load = [BUILD / "tpload", "load", checkpoint, "--device", "cpu"]
    outcome = pinned_to(CPUS[:1], *load, environment={}, launcher=mpirun(3)).succeeded()
    [hint] = outcome.stderr.splitlines()
    assert hint.startswith(f"{WARNING}rank 0 on")
    assert all(words in hint for words in ["2 more", "--bind-to none", "--cpus-per-task"])


@needs_two_cpus
@pytest.mark.parametrize("one_core", [True, False])
def test_two_threads_of_a_core_are_one_core(checkpoint, tmp_path, one_core):
    siblings = f"/sys/devices/system/cpu/cpu{CPUS[0]}/topology/thread_siblings_list"
    topology = {
        siblings: f"{CPUS[0]},{CPUS[1] if one_core else 1000}",
        "/sys/devices/system/cpu/online": "0-1000",
    }
    load = [BUILD / "tpload", "load", checkpoint, "--device", "cpu"]
    outcome = pinned_to(CPUS[:2], *load, environment=machine_with(tmp_path, topology)).succeeded()
    assert ("one core" in outcome.stderr) == one_core


def cgroups(root, version, rank, job_limit, task_limit):
    """A rank's own group, inside the job's. Cached files fill the job's to its limit."""
    group = f"/job:7/task_{rank}"
    if version == 2:
        top, limit, usage, prefix = "/sys/fs/cgroup", "memory.max", "memory.current", ""
    else:
        top, prefix = "/sys/fs/cgroup/memory", "total_"
        limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
    shared = {
        f"{top}/job:7/{limit}": job_limit,
        f"{top}/job:7/{usage}": job_limit,
        f"{top}/job:7/memory.stat": f"{prefix}active_file 0\n{prefix}inactive_file {job_limit}",
        f"{top}{group}/{limit}": task_limit,
    }
    machine_with(root / "host", shared)
    line = f"0::{group}" if version == 2 else f"4:memory:{group}"
    environment = machine_with(root / str(rank), {"/proc/self/cgroup": line})
    (root / str(rank) / "sys").symlink_to(root / "host" / "sys")
    return environment


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("job", "task", "fits"),
    [(0.75, 100, False), (100, 0.75, True), (100, 0.4, False)],
    ids=["the job's is shared", "a task's is its own", "a task's is too small"],
)
def test_the_limit_of_the_job_counts(checkpoint, tmp_path, version, job, task, fits):
    """The limits are shares of the model, of which each of two ranks holds half."""
    limits = [int(share * byte_count(MODEL.hf_tensors())) for share in (job, task)]
    outcome = run(
        *("load", checkpoint, "--device", "cpu"),
        ranks=2,
        rank_environment=lambda rank: cgroups(tmp_path, version, rank, *limits),
    )
    if fits:
        outcome.succeeded()
    else:
        outcome.failed(2, "does not fit")


def test_the_doctor_shows_the_limit_as_free_memory(tmp_path):
    limited = cgroups(tmp_path, 2, 0, 2**26, "max")
    outcome = run("doctor", "--json", "--device", "cpu", rank_environment=lambda rank: limited)
    assert json.loads(outcome.succeeded().stdout)["ranks"][0]["free_bytes"] == 2**26
