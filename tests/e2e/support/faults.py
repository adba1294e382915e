"""Runs the command with faults injected by tests/faults, and notes what became of each rank."""

import os
import re
import signal
import socket
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.command import BUILD, Outcome, execute
from support.devices import CPU
from support.programs import mpirun

HOST = socket.gethostname()
TEMPORARY = ("tpload.draft", "*.json.unfinished")


@dataclass(frozen=True)
class Fault:
    """See tests/faults/fault.h."""

    point: str
    effect: str
    rank: int = 0
    number: int = 0


@dataclass
class RankLog:
    pid: int | None = None
    calls: Counter | None = None
    fired_at: float | None = None
    file: str = ""

    @classmethod
    def read(cls, path):
        log = cls(calls=Counter())
        for line in path.read_text().splitlines() if path.exists() else []:
            kind, _, rest = line.partition(" ")
            if kind == "start":
                log.pid = int(rest)
            elif kind == "call":
                log.calls[rest] += 1
            else:
                seconds, _, log.file = rest.partition(" ")
                log.fired_at = float(seconds)
        return log


@dataclass
class Trial:
    outcome: Outcome
    logs: list
    fired: bool
    seconds: float | None
    """From the last fault until the launcher had ended."""


def injector():
    library = BUILD / "faults" / "libinjected_fault.so"
    if not library.exists():
        pytest.skip(f"the build has no {library.name}: it needs MPI and TPLOAD_BUILD_TESTS=ON")
    return library


def fault_settings(source, log, fault):
    settings = {"FAULT_SOURCE": source.resolve(), "FAULT_LOG": log}
    if fault:
        settings |= {f"FAULT_{name.upper()}": value for name, value in vars(fault).items()}
    return settings


def rank_command(arguments, source, log, fault=None, environment=None):
    settings = {"LD_PRELOAD": injector()} | fault_settings(source, log, fault)
    assignments = (f"{name}={value}" for name, value in (settings | (environment or {})).items())
    # A shell that starts the tests in the background has them ignore SIGINT.
    return ["env", "--default-signal=INT", *assignments, BUILD / "tpload", *arguments]


def process_state(pid):
    """Its letter in /proc, or None if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def wait_for(condition, what, deadline=30):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"still waiting for {what}"
        time.sleep(0.01)


def wait_until_gone(logs):
    pids = [log.pid for log in logs if log.pid]
    wait_for(lambda: all(process_state(pid) in (None, "Z") for pid in pids), f"the end of {pids}")


def attend(launcher, log_paths, resume_after):
    """Resumes a job whose ranks have all stopped, and ends a launcher that outlives them all."""
    while launcher.returncode is None:
        time.sleep(0.5)
        pids = [RankLog.read(path).pid for path in log_paths]
        states = {process_state(pid) if pid else "not started" for pid in pids}
        if resume_after and states == {"T"}:
            time.sleep(resume_after)
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        elif states <= {None, "Z"}:
            time.sleep(10)
            launcher.kill()


def status_told_by_mpirun(outcome):
    """Open MPI 4.1's may crash or hang on its way out, if ranks died in MPI_Init or _Finalize."""
    if told := re.search(r"Exit code: +(\d+)", outcome.stderr):
        return int(told[1])
    told = re.search(r"exited\s+on\s+signal\s+(\d+)", outcome.stderr)
    return 128 + int(told[1]) if told else outcome.status


def inject(
    faults, verb, source, *options, ranks=3, device=CPU, grace=False, census=False, resume_after=0
):
    """Fails if a rank outlives the job. With `grace`, mpirun waits as usual before it kills."""
    arguments = [verb, source, *options, "--device", device.option]
    by_rank = {fault.rank: fault for fault in faults}
    counting = {"FAULT_CENSUS": 1} if census else {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, str(rank)) for rank in range(ranks)]
        command = []
        for rank, path in enumerate(paths):
            if ranks > 1:
                command += [":", "-np", 1] if rank else mpirun(1)
            if ranks > 1 and grace and rank == 0:
                command += ["--mca", "odls_base_sigkill_timeout", 1]
            environment = device.rank_environment(rank, ranks) | counting
            command += rank_command(arguments, source, path, by_rank.get(rank), environment)
        outcome = execute(
            command,
            os.environ,
            deadline=180 if device.real_gpus else 60,
            meanwhile=lambda launcher: attend(launcher, paths, resume_after),
        )
        ended_at = time.monotonic()
        logs = [RankLog.read(path) for path in paths]
    wait_until_gone(logs)
    if ranks > 1 and outcome.status < 0:
        outcome.status = status_told_by_mpirun(outcome)
    times = [logs[rank].fired_at for rank in by_rank]
    fired = bool(times) and None not in times
    return Trial(outcome, logs, fired, ended_at - max(times) if fired else None)


def inject_stall(fault, *arguments, device=CPU, **settings):
    """With a short --timeout, but one that lets this machine get as far as the fault."""
    for timeout in [30] if device.real_gpus else [4, 30]:
        trial = inject([fault], *arguments, "--timeout", timeout, device=device, **settings)
        timed_out_early = not trial.fired and "no progress" in trial.outcome.stderr
        if not timed_out_early:
            break
    return trial


def temporary_files(folder):
    return [path for pattern in TEMPORARY for path in folder.rglob(pattern)]
