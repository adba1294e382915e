"""Runs a stage's steps before its deadline, and keeps its log and its JSON."""

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from kit.contents import ROOT, KitError

GRACE_SECONDS = 15
"""For an interrupted step to write what it has found, and to remove its files."""


class Verdict(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass
class Step:
    name: str
    verdict: Verdict
    note: str = ""
    seconds: float = 0
    optional: bool = False
    """The stage can pass though this is skipped."""
    results: dict[str, Any] = field(default_factory=dict)

    def passed(self) -> bool:
        return self.verdict == Verdict.PASSED


class Stage:
    """A context, in which a KitError ends only this stage."""

    def __init__(self, name: str, out: Path, seconds: float, environment: dict[str, str]) -> None:
        self.name = name
        self.environment = environment
        self._steps: list[Step] = []
        self._json = out / f"{name}.json"
        self._log = (out / f"{name}.log").open("wb", buffering=0)
        self._start = time.monotonic()
        self._end = self._start + seconds
        self._took: float | None = None

    def __enter__(self) -> "Stage":
        self._write_json()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is not None:
            note = str(error) if isinstance(error, Exception) else "interrupted"
            self._steps.append(Step("stopped", Verdict.FAILED, note))
        self._took = time.monotonic() - self._start
        self._say(self.summary())
        self._write_json()
        self._log.close()
        return isinstance(error, KitError)

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def run(self, name: str, *command: str | Path, optional: bool = False) -> Step:
        """An optional step that fails counts as skipped."""
        words, start = [str(word) for word in command], time.monotonic()
        self._say(f"{self.name}: {name}: {shlex.join(words)}")
        fault = self._execute(words) if self.seconds_left() > 0 else "the deadline had passed"
        verdict = Verdict.PASSED if not fault else Verdict.SKIPPED if optional else Verdict.FAILED
        self._steps.append(Step(name, verdict, fault, time.monotonic() - start, optional))
        self._write_json()
        return self._steps[-1]

    def verdict(self) -> Verdict:
        verdicts = {step.verdict for step in self._steps if not step.optional}
        worst_first = [Verdict.FAILED, Verdict.SKIPPED, Verdict.PASSED]
        return next((each for each in worst_first if each in verdicts), Verdict.SKIPPED)

    def summary(self) -> str:
        notes = [f"\n  {s.name}: {s.verdict.value}: {s.note}" for s in self._steps if s.note]
        return f"{self.name} {self.verdict().value} in {self._took:.0f} s{''.join(notes)}"

    def _execute(self, words: list[str]) -> str:
        """What went wrong, if anything."""
        # A session of its own can be ended whole, but sudo could not ask for a password in it.
        limited = self._end < math.inf
        try:
            process = subprocess.Popen(
                words,
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL if limited else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=limited,
            )
        except OSError as error:
            return f"cannot run {words[0]}: {error.strerror}; install it, or add it to the PATH"
        copying = threading.Thread(target=self._copy, args=(process.stdout,), daemon=True)
        copying.start()
        try:
            status = process.wait(self.seconds_left() if limited else None)
        except subprocess.TimeoutExpired:
            return "stopped at the deadline; raise --deadline"
        finally:
            if limited:
                _end_session(process)
            copying.join(1)
        return f"status {status}; see {self.name}.log" if status else ""

    def _copy(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._log.write(line)
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()

    def _say(self, text: str) -> None:
        self._copy([os.fsencode(f"gpu: {text}\n")])

    def _write_json(self) -> None:
        record = {
            "stage": self.name,
            "verdict": "unfinished" if self._took is None else self.verdict(),
            "seconds": self._took,
            "steps": [asdict(step) for step in self._steps],
        }
        self._json.write_text(json.dumps(record, indent=1) + "\n")


def _end_session(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
