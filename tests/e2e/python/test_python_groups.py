"""The Python library on a torch.distributed group. The checks are in the modules named here."""

import os
import sys
from pathlib import Path

import pytest

from support import devices
from support.programs import ROOT, output_of
from support.rank_checks import assert_all_passed


def run_checks(module, scratch, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    output_of(
        sys.executable,
        "-m",
        module,
        scratch,
        cwd=Path(__file__).parents[1],
        environment=environment,
    )
    assert_all_passed(scratch)


def test_every_check_passes_on_every_rank(tmp_path):
    run_checks("support.group_ranks", tmp_path)


def test_stand_in_every_check_passes_on_every_rank(tmp_path):
    path = [str(ROOT / "tests" / "stand_in"), *filter(None, [os.environ.get("PYTHONPATH")])]
    device = devices.stand_in(PYTHONPATH=os.pathsep.join(path))
    run_checks("support.stand_in_ranks", tmp_path, **device.environment)


@pytest.mark.gpu
def test_every_check_passes_on_every_rank_of_a_card(tmp_path):
    devices.card()
    run_checks("support.card_ranks", tmp_path)
