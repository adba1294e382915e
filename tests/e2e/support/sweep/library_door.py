"""A sweep's calls in C++ on MPI, or in Python on gloo. The same ranks meet fault after fault."""

import os
import signal
import sys

from support.command import BUILD, ERROR, Outcome
from support.faults import Fault, RankLog, Trial, fault_settings, injector
from support.programs import mpirun
from support.sweep.calls import RANKS, Call, expected_targets
from support.sweep.library_ranks import LibraryRanks

NO_FAULT = Fault("", "")
LOSES_THE_RANK = ("stop", "kill")


def as_outcome(status, message):
    return Outcome(status, "", ERROR + message if status else "")


class LibraryDoor:
    calls_at_once = 1

    def __init__(self, name):
        self.name, self._ranks = name, None

    def loads(self):
        return [Call("load"), Call("load_into"), Call("save")]

    def inject(self, call, source, fault, place):
        if not fault or fault.effect not in LOSES_THE_RANK:
            return self._inject(call, source, fault, place)
        # With a short timeout, but one that lets this machine get as far as the fault.
        for timeout in ["4", "30"]:
            trial = self._inject(call, source, fault, place, timeout=timeout)
            if trial.fired or "no progress" not in trial.outcome.stderr:
                break
        return trial

    def fetch(self, call, addresses, environments, place):
        self._ask(call, addresses, environments, place)
        return self._agreed([self._ranks.answer_of(rank) for rank in range(RANKS)])

    def close(self):
        try:
            if self._ranks:
                self._ranks.finish()
        finally:
            self.reset()

    def reset(self):
        """The next call gets new ranks."""
        if self._ranks:
            self._ranks.end()
        self._ranks = None

    def _command(self, stem):
        # A shell that starts the tests in the background has them ignore SIGINT.
        preload = ["env", "--default-signal=INT", f"LD_PRELOAD={injector()}"]
        if self.name == "C++":
            return [*mpirun(RANKS), *preload, BUILD / "door", stem]
        return [*preload, sys.executable, "-m", "support.python_door", stem, RANKS]

    def _ask(self, call, checkpoints, environments, place, **options):
        self._ranks = self._ranks or LibraryRanks(self._command, RANKS)
        # A rank keeps its environment, so what an earlier call set must be undone.
        calm = fault_settings(place, os.devnull, NO_FAULT) | {"FAULT_CENSUS": ""}
        self._ranks.ask(
            {
                "call": call.verb,
                "checkpoint": str(checkpoints[rank]),
                "options": call.options | options | {"device": "cpu"},
                "shapes": {name: tensor.shape for name, tensor in target.items()},
                "out": str(place / "out"),
                "dump": str(place / str(rank)),
                "environment": {k: str(v) for k, v in (calm | environments[rank]).items()},
            }
            for rank, target in enumerate(expected_targets(call))
        )

    def _inject(self, call, source, fault, place, **options):
        paths = [place / f"{rank}.log" for rank in range(RANKS)]
        struck = fault.rank if fault else 0
        environments = [
            fault_settings(source, path, fault if rank == struck else None)
            | {"FAULT_CENSUS": "" if fault else "1"}
            for rank, path in enumerate(paths)
        ]
        self._ask(call, [source] * RANKS, environments, place, **options)
        others = [self._ranks.answer_of(rank) for rank in range(RANKS) if rank != struck]
        own = self._answer_of_struck(struck, fault, paths[struck])
        logs = [RankLog.read(path) for path in paths]
        fired = logs[struck].fired_at is not None
        outcome = self._agreed([*others, own] if not fired or self._is_told(fault) else others)
        assert own is None or own[0] == outcome.status, (own, outcome)
        if fired and fault.effect in LOSES_THE_RANK:
            self.reset()
        return Trial(outcome, logs, fired, None)

    def _answer_of_struck(self, rank, fault, log_path):
        """Once the others have answered. A stopped rank goes on, and must then fail too."""
        log = RankLog.read(log_path)
        if log.fired_at and fault.effect == "kill":
            return None
        if log.fired_at and fault.effect == "stop":
            os.kill(log.pid, signal.SIGCONT)
        return self._ranks.answer_of(rank)

    def _is_told(self, fault):
        """Whether the struck rank gets the job's error, and not one of its own."""
        is_raised_in_python = fault.point == "progress" or fault.effect == "int"
        return fault.effect not in LOSES_THE_RANK and not (
            self.name == "Python" and is_raised_in_python
        )

    @staticmethod
    def _agreed(answers):
        assert len(set(answers)) == 1, f"the ranks disagree: {answers}"
        return as_outcome(*answers[0])
