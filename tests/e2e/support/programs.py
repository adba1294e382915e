"""Runs programs that use the libraries: alone, under mpirun, or under torchrun."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.command import MPI_ENVIRONMENT, _stop

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
ENVIRONMENT = MPI_ENVIRONMENT | {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


def output_of(*command, deadline=300, environment=None, cwd=None):
    """The standard output of a command that must succeed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        process = subprocess.Popen(
            list(map(str, command)),
            env=(environment or os.environ) | ENVIRONMENT | {"TMPDIR": scratch},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output, errors = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired as expired:
            pytest.fail(f"still running after {deadline} s: {command}\n{expired.stderr}")
        finally:
            _stop(process)
    assert process.returncode == 0, output + errors
    return output


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", port]
    return [sys.executable, "-m", "torch.distributed.run", *where, "--nproc-per-node", ranks]
