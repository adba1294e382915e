"""Ranks of tests/api/door.cpp or of python_door.py, which stay to answer one call after another."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from support.command import MPI_ENVIRONMENT
from support.programs import ENVIRONMENT

DEADLINE = 180


class LibraryRanks:
    def __init__(self, command_for, ranks):
        """`command_for` gets the stem of the pipes' names."""
        self._owned = contextlib.ExitStack()
        scratch = Path(self._owned.enter_context(tempfile.TemporaryDirectory()))
        self._requests = [self._pipe(scratch / f"calls.{rank}.in") for rank in range(ranks)]
        self._answers = [self._pipe(scratch / f"calls.{rank}.out") for rank in range(ranks)]
        self._log = scratch / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, command_for(scratch / "calls"))),
                env=os.environ | MPI_ENVIRONMENT | ENVIRONMENT | {"TMPDIR": str(scratch)},
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _pipe(self, path):
        os.mkfifo(path)
        # Open for both, so that neither side waits for the other to open it.
        return self._owned.enter_context(path.open("r+b", buffering=0))

    def ask(self, requests):
        for pipe, request in zip(self._requests, requests, strict=True):
            pipe.write(json.dumps(request).encode() + b"\n")

    def answer_of(self, rank):
        """Its status and its message."""
        end = time.monotonic() + DEADLINE
        while not select.select([self._answers[rank]], [], [], 0.5)[0]:
            assert self._process.poll() is None, f"the ranks ended: {self._log.read_text()}"
            assert time.monotonic() < end, f"rank {rank} hangs: {self._log.read_text()}"
        return tuple(json.loads(self._answers[rank].readline()))

    def finish(self):
        """Whatever they have been through, they must end well."""
        for pipe in self._requests:
            pipe.close()
        assert self._process.wait(DEADLINE) == 0, self._log.read_text()

    def end(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGTERM)  # mpirun passes this on to its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._owned.close()
