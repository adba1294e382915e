"""Starts and times one load by tpload or by a peer."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import peers


@dataclass(frozen=True)
class Job:
    workload: str
    checkpoint: Path
    ranks: int


@dataclass(frozen=True)
class Run:
    seconds: float
    """From first touching the checkpoint until the slowest rank has its slices."""
    report: dict[str, Any] = field(default_factory=dict)


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def load(self, job: Job, save: Path | None = None) -> Run:
        """With `save`, each rank then writes model-rank-R-part-P.safetensors there, untimed."""


@dataclass(frozen=True)
class Tpload:
    program: Path
    staging_bytes: int
    name: str = "tpload"

    def load(self, job: Job, save: Path | None = None) -> Run:
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with tempfile.TemporaryDirectory() as scratch:
            report_file = Path(scratch) / "report.json"
            command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(job.ranks)]
            command += [str(self.program), "load", str(job.checkpoint), "--device", "cpu"]
            command += ["--staging", str(self.staging_bytes), "--report", str(report_file)]
            if save:
                command += ["--save", str(save)]
            subprocess.run(command, env=os.environ | as_root, stdout=subprocess.DEVNULL, check=True)
            report = json.loads(report_file.read_text())
        return Run(report["seconds"], report)


@dataclass(frozen=True)
class Peer:
    name: str

    def load(self, job: Job, save: Path | None = None) -> Run:
        if save:
            save.mkdir()
        with contextlib.ExitStack() as stack:
            ranks = [stack.enter_context(self._start(job, rank, save)) for rank in range(job.ranks)]
            # Imports are over on every rank before any clock starts.
            for process in ranks:
                self._read_line(process)
            for process in ranks:
                print("go", file=process.stdin, flush=True)
            times = [float(time) for process in ranks for time in self._read_line(process).split()]
        if any(process.returncode for process in ranks):
            raise RuntimeError(f"a rank of {self.name} failed")
        return Run(max(times) - min(times))

    def _start(self, job: Job, rank: int, save: Path | None) -> "subprocess.Popen[str]":
        arguments = [self.name, job.workload, job.checkpoint, rank, job.ranks, save or ""]
        command = [sys.executable, peers.__file__, *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _read_line(self, process: "subprocess.Popen[str]") -> str:
        if process.stdout is None or not (line := process.stdout.readline()):
            raise RuntimeError(f"a rank of {self.name} ended early")
        return line
