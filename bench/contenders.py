"""Starts and times one load by tpload, by a peer, or by the bare limit."""

import functools
import importlib
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from safetensors.torch import load_file

from bits import Fingerprints, fingerprints
from limit import DiskRead, PinnedCopy, read_share
from peers import Peer, still_in_files
from ranks import LoadError, Rank, on_ranks, span, timed
from workloads import Job

if TYPE_CHECKING:
    from tpload import Weights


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

    def load(self, job: Job, check: bool, seconds: float) -> Run:
        """Checking comes after the clock has stopped. Raises LoadError, also after `seconds`."""


@dataclass(frozen=True)
class Tpload:
    """The command, for loads into host memory."""

    program: Path
    name: ClassVar[str] = "tpload"

    def load(self, job: Job, check: bool, seconds: float) -> Run:
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with tempfile.TemporaryDirectory(dir=job.checkpoint.parent) as scratch:
            report_file, saved = Path(scratch, "report.json"), Path(scratch, "saved")
            launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(job.ranks)]
            command = [*launcher, str(self.program), "load", str(job.checkpoint)]
            command += ["--device", job.device, "--report", str(report_file)]
            command += ["--dtype", str(job.workload.dtype).removeprefix("torch.")]
            command += ["--exchange", job.workload.exchange]
            command += ["--save", str(saved)] if check else []
            if seconds < math.inf:
                command = ["timeout", str(seconds), *command]
            ended = subprocess.run(command, env=os.environ | as_root, stdout=subprocess.DEVNULL)
            if ended.returncode != 0:
                raise LoadError(f"{command[0]} ended with status {ended.returncode}")
            report = json.loads(report_file.read_text())
            held = [_saved_by(rank, saved) for rank in range(job.ranks)] if check else None
        return Run(report["seconds"], held, report)


def _saved_by(rank: int, folder: Path) -> Fingerprints:
    held: Fingerprints = {}
    for part in folder.glob(f"model-rank-{rank}-part-*.safetensors"):
        held |= fingerprints(load_file(part))
    return held


def with_tpload(job: Job, rank: Rank) -> "Weights":
    import tpload  # The host's benchmark does without the package.

    workload = job.workload
    return tpload.load(
        job.checkpoint, device=rank.device, dtype=workload.dtype, exchange=workload.exchange
    )


@dataclass(frozen=True)
class TploadInPython:
    """For loads onto GPUs: the peers' harness, in which the CUDA context is already made."""

    name: ClassVar[str] = Tpload.name

    def load(self, job: Job, check: bool, seconds: float) -> Run:
        work = functools.partial(self._run_rank, job, check)
        times, held, reports = zip(*on_ranks(job.ranks, job.device, work, seconds), strict=True)
        return Run(span(list(times)), list(held) if check else None, reports[0])

    def _run_rank(
        self, job: Job, check: bool, rank: Rank
    ) -> tuple[list[float], Fingerprints, dict[str, Any]]:
        importlib.import_module("tpload")
        times, weights = timed(rank, lambda: with_tpload(job, rank))
        return times, _checked(weights, rank) if check else {}, weights.report


def _checked(tensors: Mapping[str, torch.Tensor], rank: Rank) -> Fingerprints:
    """A tensor that is not on the rank's device counts as missing."""
    return fingerprints(
        {name: each for name, each in tensors.items() if each.device == rank.device}
    )


@dataclass(frozen=True)
class PeerContender:
    peer: Peer

    @property
    def name(self) -> str:
        return self.peer.name

    def load(self, job: Job, check: bool, seconds: float) -> Run:
        work = functools.partial(self._run_rank, job, check)
        ranks = on_ranks(job.ranks, job.device, work, seconds)
        held = [found for _, found in ranks] if check else None
        return Run(span([times for times, _ in ranks]), held)

    def _run_rank(self, job: Job, check: bool, rank: Rank) -> tuple[list[float], Fingerprints]:
        importlib.import_module(self.peer.module)  # So that no clock counts it.
        weights = {weight.name: weight for weight in job.workload.model.weights()}
        times, tensors = timed(rank, lambda: self.peer.load(job, weights, rank))
        if lazy := still_in_files(tensors, job.checkpoint):
            raise RuntimeError(f"{self.name} left {lazy[0]} in the mapped file")
        return times, _checked(tensors, rank) if check else {}


@dataclass(frozen=True)
class Limit:
    name: ClassVar[str] = "the limit"

    def load(self, job: Job, check: bool, seconds: float) -> Run:
        work = functools.partial(self._run_rank, job)
        return Run(span(on_ranks(job.ranks, job.device, work, seconds)))

    def _run_rank(self, job: Job, rank: Rank) -> list[float]:
        if job.device == "cuda":
            bare = DiskRead(job, rank) if job.workload.cold else PinnedCopy(job, rank)
            return timed(rank, bare)[0]
        return timed(rank, lambda: read_share(job, rank))[0]
