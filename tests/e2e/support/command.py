"""Runs the tpload command, alone or under mpirun, with a deadline that catches a hang."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("TPLOAD_BUILD_DIR", Path(__file__).parents[3] / "build")).resolve()
ERROR = "tpload: error: "
WARNING = "tpload: warning: "
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # One host: no probing for fabrics, no spinning on shared cores, no pause after a failure.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def succeeded(self):
        assert self.status == 0, self.stderr
        assert ERROR not in self.stderr
        return self

    def failed(self, status, *words):
        """Asserts the exit status, and one error for the whole job that holds all the words."""
        assert self.status == status, self.stderr
        errors = [line for line in self.stderr.splitlines() if line.startswith(ERROR)]
        assert len(errors) == 1, self.stderr
        # mpirun adds its own notice, which starts with a rule.
        message = self.stderr.partition(ERROR)[2].partition("\n-----")[0]
        for word in words:
            assert str(word) in message
        return message


def run(
    *arguments,
    ranks=1,
    rank_environment=lambda rank: {},
    rank_arguments=lambda rank: [],
    stderr=subprocess.PIPE,
    deadline=120,
):
    """One rank runs without a launcher."""

    def rank_command(rank):
        settings = [f"{name}={value}" for name, value in rank_environment(rank).items()]
        return [
            "env",
            *settings,
            str(BUILD / "tpload"),
            *map(str, [*arguments, *rank_arguments(rank)]),
        ]

    if ranks == 1:
        command = rank_command(0)
    else:
        command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", "1", *rank_command(0)]
        for rank in range(1, ranks):
            command += [":", "-np", "1", *rank_command(rank)]
    return execute(command, os.environ, deadline, stderr=stderr)


def execute(command, environment, deadline, stderr=subprocess.PIPE, cwd=None, meanwhile=None):
    """`meanwhile` gets the process, on a thread of its own."""
    # Jobs that start together race to make and remove Open MPI's folder, unless each has its own.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment | MPI_ENVIRONMENT | {"TMPDIR": scratch},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        if meanwhile:
            threading.Thread(target=meanwhile, args=(process,), daemon=True).start()
        try:
            output, errors = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired as expired:
            pytest.fail(f"still running after {deadline} s: {command}\n{expired.stderr}")
        finally:
            _stop(process)
    # Decoded here because text mode would turn a progress bar's carriage returns into newlines.
    return Outcome(process.returncode, output.decode(), (errors or b"").decode(errors="replace"))


def _stop(process):
    if process.poll() is not None:
        return
    process.terminate()  # mpirun passes this on to its ranks.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
        return
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
