"""Seeded faults over the phases and ranks: no hang, no wrong bits, and a message with the cause."""

import random
import re
import shutil
import signal
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from support import devices
from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import BUILD, ERROR
from support.faults import HOST, Fault, inject, inject_stall, temporary_files
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama(head_dim=8, layers=1)
RANKS = 3
OPTIONS = ("--tp", RANKS, "--staging", "1MiB", "--io", "buffered", "--exchange", "always")

ERROR_CAUSES = {
    "header": "Input/output error",
    "read": "Input/output error",
    "allocate": "cannot allocate",
    "new": "out of host memory",
    "send": "MPI_Issend failed",
    "exchange": "MPI_Irecv failed",
    "write": "No space left",
    "sync": "No space left",
}
PHASES = {
    "init": "start",
    "join": "start",
    "header": "open",
    "plan": "plan",
    "read": "load|reshard",
    "exchange": "load",
    "write": "save|reshard",
    "sync": "save|reshard",
    "finalize": "finish",
}
KINDS = [
    *((point, "error") for point in ERROR_CAUSES),
    *((point, effect) for point in ["header", "read"] for effect in ["transient", "short"]),
    *((point, "truncate") for point in ["header", "plan", "allocate", "read"]),
    *((point, "stop") for point in [*PHASES, "send", "allocate"]),
    *((point, "hang") for point in ["header", "plan", "read", "write", "sync"]),
    *((point, "kill") for point in ["init", "send", "read", "write", "sync"]),
    *((point, "term") for point in ["init", "header", "read", "exchange", "write"]),
]


@dataclass(frozen=True)
class Work:
    verb: str
    device: devices.Device

    def arguments(self, source, out):
        return (self.verb, source, *["--save"] * (self.verb == "load"), out, *OPTIONS)


def take_census(work, source, out):
    """How often each rank passes each point in a run without faults."""
    trial = inject([], *work.arguments(source, out), device=work.device, census=True)
    trial.outcome.succeeded()
    return [log.calls for log in trial.logs]


def draw(rng, kind, censuses):
    point, effect = kind
    places = [
        (work, rank, calls[point])
        for work, census in censuses
        for rank, calls in enumerate(census)
        # The stand-in's own allocations are not the product's.
        if calls[point] and (point != "new" or work.device is devices.CPU)
    ]
    work, rank, calls = rng.choice(places)
    # The number of these calls depends on timing, so the last ones may not come again.
    reach = calls // 2 if point in ("send", "new") else calls
    return work, Fault(point, effect, rank, rng.randrange(reach))


def check_message(fault, trial):
    outcome, rank = trial.outcome, f"rank {fault.rank}"
    if fault.effect == "error":
        # A bad header is named with the rank only where hosts have their own copies.
        names = [] if fault.point == "header" else [f"{rank} on {HOST}"]
        message = outcome.failed(1, ERROR_CAUSES[fault.point], *names)
        if fault.point in ("header", "write", "sync"):
            assert trial.logs[fault.rank].file in message
        assert fault.point != "read" or ".safetensors" in message
    elif fault.effect == "truncate":
        assert re.search("cut short|changed", outcome.failed(1, ".safetensors"))
    elif fault.effect in ("stop", "hang"):
        phases = PHASES.get(fault.point, r"\w+")
        assert re.search(f"phase '({phases})': .*{rank}", outcome.failed(1)), outcome.stderr
    elif fault.effect in ("kill", "term"):
        number = signal.SIGKILL if fault.effect == "kill" else signal.SIGTERM
        assert outcome.status == 128 + number, outcome.stderr
        assert outcome.stderr.count(ERROR) <= 1
    else:
        outcome.succeeded()


def try_fault(work, fault, pristine, place, expected):
    source, out = shutil.copytree(pristine, place / "source"), place / "out"
    arguments = work.arguments(source, out)
    if fault.effect in ("stop", "hang"):
        trial = inject_stall(fault, *arguments, device=work.device)
    else:
        trial = inject([fault], *arguments, device=work.device)
    looks_whole = any(out.glob("*")) and not (out / "tpload.unfinished").exists()
    if trial.outcome.status == 0 or looks_whole:
        assert looks_whole
        assert_ranks_hold(read_ranks(out), expected)
        assert (out / "tpload.json").exists()
    # A file may be cut after its last byte was read, and a signal may come too late to matter.
    harmless = fault.effect in ("truncate", "term") and trial.outcome.status == 0
    if trial.fired and not harmless:
        check_message(fault, trial)
    if fault.effect == "term":
        assert not temporary_files(out)
    shutil.rmtree(place)
    return trial


def sweep(tmp_path, kinds):
    """The seconds that each kind took to end its jobs. Every one of `kinds` has fired."""
    pristine = write_hf(tmp_path / "pristine", MODEL, files=RANKS)
    expected = slices(MODEL.hf_tensors(), MODEL, RANKS)
    works = [Work("load", devices.CPU), Work("reshard", devices.CPU)]
    if (BUILD / "stand_in").is_dir():
        works.append(Work("load", devices.stand_in()))
    censuses = [(w, take_census(w, pristine, tmp_path / f"c{i}")) for i, w in enumerate(works)]

    def run_one(seed, kind):
        rng = random.Random(seed)
        for _ in range(5):
            work, fault = draw(rng, kind, censuses)
            try:
                trial = try_fault(work, fault, pristine, tmp_path / str(seed), expected)
            except (AssertionError, pytest.fail.Exception) as error:
                return f"{work.verb} on {work.device.option}, {fault}: {error}"
            if trial.fired:
                return trial.seconds
        return f"{kind} never fired"

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_one, range(len(kinds)), kinds))
    problems = [result for result in results if isinstance(result, str)]
    assert not problems, "\n".join(problems)
    seconds = defaultdict(list)
    for (_, effect), result in zip(kinds, results, strict=True):
        seconds[effect].append(result)
    return seconds


def test_a_sample_of_faults(tmp_path):
    sweep(tmp_path, random.Random(7).sample(KINDS, 6))


@pytest.mark.long
def test_over_two_hundred_faults(tmp_path):
    kinds = KINDS * 5
    assert len(kinds) >= 200
    for effect, seconds in sweep(tmp_path, kinds).items():
        times = f"median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s"
        print(f"{effect}: {len(seconds)} jobs ended after {times}")
