"""Checks that the ranks of a gloo group run in turn. Each leaves one verdict per rank.

The ranks are forked, so that torch is imported once.
"""

import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


class Checks:
    def __init__(self, ranks):
        self.ranks = ranks
        self.functions = {}

    def __call__(self, function):
        """Adds a check, which takes the scratch folder and the rank."""
        self.functions[function.__name__] = function

    def run(self, scratch):
        torch.multiprocessing.start_processes(
            self._run_rank, (scratch,), self.ranks, start_method="fork"
        )

    def _run_rank(self, rank, scratch):
        meeting = f"file://{scratch}/store"
        dist.init_process_group("gloo", meeting, timedelta(seconds=60), self.ranks, rank)
        for name, function in self.functions.items():
            verdict = "passed"
            try:
                function(scratch, rank)
            except BaseException:
                verdict = traceback.format_exc()
            (scratch / f"{name}.{rank}.verdict").write_text(verdict)
            dist.barrier()
        dist.destroy_process_group()


def assert_all_passed(scratch):
    verdicts = {path.stem: path.read_text() for path in sorted(scratch.glob("*.verdict"))}
    failures = [f"{what}:\n{text}" for what, text in verdicts.items() if text != "passed"]
    if failures or not verdicts:
        pytest.fail("\n".join(failures) or "no check ran", pytrace=False)
