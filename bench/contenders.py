"""Starts and times one load by tpload, by a peer, or by the bare limit."""

import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from bits import Fingerprints, fingerprints
from limit import PinnedCopy, read_share
from peers import Peer, still_in_files
from ranks import Rank, on_ranks
from workloads import Job

Result = TypeVar("Result")


@dataclass(frozen=True)
class Run:
    seconds: float
    """From first touching the checkpoint until the slowest rank has its slices."""
    held: list[Fingerprints] | None = None
    """By rank, if a check was asked for and there are slices to check."""
    report: dict[str, Any] = field(default_factory=dict)


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def load(self, job: Job, check: bool) -> Run:
        """Checking comes after the clock has stopped."""


@dataclass(frozen=True)
class Tpload:
    program: Path
    name: ClassVar[str] = "tpload"

    def load(self, job: Job, check: bool) -> Run:
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with tempfile.TemporaryDirectory(dir=job.checkpoint.parent) as scratch:
            report_file, saved = Path(scratch, "report.json"), Path(scratch, "saved")
            launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(job.ranks)]
            command = [*launcher, str(self.program), "load", str(job.checkpoint)]
            command += ["--device", job.device, "--report", str(report_file)]
            command += ["--dtype", str(job.workload.dtype).removeprefix("torch.")]
            command += [*job.workload.tpload_flags, *(["--save", str(saved)] if check else [])]
            subprocess.run(command, env=os.environ | as_root, stdout=subprocess.DEVNULL, check=True)
            report = json.loads(report_file.read_text())
            held = [_saved_by(rank, saved) for rank in range(job.ranks)] if check else None
        return Run(report["seconds"], held, report)


def _saved_by(rank: int, folder: Path) -> Fingerprints:
    held: Fingerprints = {}
    for part in folder.glob(f"model-rank-{rank}-part-*.safetensors"):
        held |= fingerprints(load_file(part))
    return held


def _timed(rank: Rank, work: Callable[[], Result]) -> tuple[list[float], Result]:
    """The ranks meet over gloo, so the CUDA context and NCCL's start count, as for tpload."""
    on_gpu = rank.device.type == "cuda"
    dist.all_reduce(torch.zeros(1))
    start = time.monotonic()
    if on_gpu:
        torch.cuda.set_device(rank.device)
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    end = time.monotonic()
    dist.all_reduce(torch.zeros(1))  # Leaving early would free a core for the ranks still loading.
    return [start, end], result


def _span(times: list[list[float]]) -> float:
    return max(end for _, end in times) - min(start for start, _ in times)


@dataclass(frozen=True)
class PeerContender:
    peer: Peer

    @property
    def name(self) -> str:
        return self.peer.name

    def load(self, job: Job, check: bool) -> Run:
        ranks = on_ranks(job.ranks, job.device, functools.partial(self._run_rank, job, check))
        held = [found for _, found in ranks] if check else None
        return Run(_span([times for times, _ in ranks]), held)

    def _run_rank(self, job: Job, check: bool, rank: Rank) -> tuple[list[float], Fingerprints]:
        weights = {weight.name: weight for weight in job.workload.model.weights()}
        times, tensors = _timed(rank, lambda: self.peer.load(job, weights, rank))
        if lazy := still_in_files(tensors, job.checkpoint):
            raise RuntimeError(f"{self.name} left {lazy[0]} in the mapped file")
        return times, fingerprints(tensors) if check else {}


@dataclass(frozen=True)
class Limit:
    name: ClassVar[str] = "the limit"

    def load(self, job: Job, check: bool) -> Run:
        return Run(_span(on_ranks(job.ranks, job.device, functools.partial(self._run_rank, job))))

    def _run_rank(self, job: Job, rank: Rank) -> list[float]:
        if job.device == "cuda" and not job.workload.cold:
            return _timed(rank, PinnedCopy(job, rank))[0]
        return _timed(rank, lambda: read_share(job, rank))[0]
