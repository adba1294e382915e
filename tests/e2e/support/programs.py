"""Runs programs that use the libraries: alone, under mpirun, or under torchrun."""

import os
import sys
from pathlib import Path

from support.command import execute

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


def output_of(*command, deadline=300, environment=None, cwd=None):
    """The standard output of a command that must succeed."""
    outcome = execute(command, (environment or os.environ) | ENVIRONMENT, deadline, cwd=cwd)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def torchrun(ranks):
    where = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    where += ["--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *where, "--nproc-per-node", ranks]
