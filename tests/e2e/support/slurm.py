"""A real Slurm of two nodes, in namespaces of its own: see tests/cluster/start_slurm.sh."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.command import BUILD, execute
from support.programs import ROOT

PROGRAMS = ["slurmctld", "slurmd", "sbatch", "srun", "munged", "ip", "unshare", "nsenter"]
NAMESPACES = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
# Both nodes are one machine, where Open MPI would otherwise try shared memory between them.
ENVIRONMENT = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


@dataclass
class Slurm:
    folder: Path
    pid: int

    @property
    def local(self):
        """Where each node finds its own disk."""
        return self.folder / "local"

    def disk(self, node):
        return self.folder / "disks" / f"node{node}"

    def run(self, *command, environment=None, cwd=None):
        settings = {"SLURM_CONF": self.folder / "slurm.conf"} | ENVIRONMENT | (environment or {})
        if BUILD != ROOT / "build":
            settings.setdefault("TPLOAD", BUILD / "tpload")
        outside = {name: text for name, text in os.environ.items() if "SLURM" not in name}
        return execute(
            ["nsenter", f"--net=/proc/{self.pid}/ns/net", *command],
            outside | {name: str(value) for name, value in settings.items()},
            deadline=120,
            cwd=cwd,
        )

    def submit(self, *arguments, cwd, environment=None):
        """Waits for the batch job, and gives its status and what it printed."""
        files = ["--output", cwd / "job.out", "--error", cwd / "job.err"]
        outcome = self.run("sbatch", "--wait", *files, *arguments, environment=environment, cwd=cwd)
        assert (cwd / "job.out").exists(), outcome.stderr
        outcome.stdout, outcome.stderr = (file.read_text() for file in files[1::2])
        return outcome

    def is_ready(self):
        if not (self.folder / "slurmctld.pid").exists():
            return False
        return self.run("sinfo", "--noheader", "--format", "%D %t").stdout == "2 idle\n"


def skip_unless_possible():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        pytest.skip(f"a Slurm cluster needs {', '.join(missing)}: run tests/run.sh --long")
    if os.geteuid() != 0 or execute([*NAMESPACES, "true"], os.environ, 30).status != 0:
        pytest.skip("a Slurm cluster needs root, and the right to make namespaces")


@contextlib.contextmanager
def running_slurm():
    skip_unless_possible()
    # A short path, for the sockets in it.
    with tempfile.TemporaryDirectory(prefix="slurm") as name:
        folder = Path(name)
        with (folder / "log").open("w") as log:
            script = ROOT / "tests" / "cluster" / "start_slurm.sh"
            process = subprocess.Popen([*NAMESPACES, script, folder], stdout=log, stderr=log)
        try:
            slurm, deadline = Slurm(folder, process.pid), time.monotonic() + 120
            while not slurm.is_ready():
                assert process.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
            yield slurm
        finally:
            process.kill()  # The kernel then ends every process in the namespace.
            process.wait()
