"""The Python library on a torch.distributed group. The checks are in support/group_ranks.py."""

import sys
from pathlib import Path

from support.group_ranks import CHECKS, RANKS
from support.programs import output_of


def test_every_check_passes_on_every_rank(tmp_path):
    output_of(sys.executable, "-m", "support.group_ranks", tmp_path, cwd=Path(__file__).parent)
    verdicts = {
        f"{name} on rank {rank}": (tmp_path / f"{name}.{rank}").read_text()
        for name in CHECKS
        for rank in range(RANKS)
    }
    failures = [f"{what}:\n{text}" for what, text in verdicts.items() if text != "passed"]
    assert not failures, "\n".join(failures)
