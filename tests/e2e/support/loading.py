"""Runs `tpload load`, and collects what the ranks held and reported."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.command import Outcome, run
from support.devices import CPU
from support.saved import read_ranks


@dataclass
class Loaded:
    folder: Path
    ranks: list
    report: dict
    outcome: Outcome


def try_load(checkpoint, *options, ranks=1, device=CPU, **run_options):
    return run(
        *("load", checkpoint, "--device", device.option, *options),
        ranks=ranks,
        rank_environment=lambda rank: device.rank_environment(rank, ranks),
        **run_options,
    )


def load_and_save(scratch, checkpoint, *options, **run_options):
    results = Path(tempfile.mkdtemp(dir=scratch))
    folder, report = results / "saved", results / "report.json"
    outcome = try_load(checkpoint, *options, "--save", folder, "--report", report, **run_options)
    outcome.succeeded()
    return Loaded(folder, read_ranks(folder), json.loads(report.read_text()), outcome)
