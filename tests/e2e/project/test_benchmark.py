"""The benchmark still runs, and its check of the bits can fail. Nothing here looks at a time."""

import os
import sys

import pytest

from support.command import BUILD, execute
from support.programs import ROOT, output_of

pytestmark = pytest.mark.long

BENCHMARK = [sys.executable, ROOT / "bench" / "run.py", "--tiny", "--repeats", "1"]


def test_every_kind_of_workload_runs(tmp_path):
    workloads = ["cast", "merge", "redistribute", "experts"]
    output = output_of(*BENCHMARK, "--scratch", tmp_path, "--workloads", *workloads, deadline=900)
    for contender in ["tpload", "the limit", "safetensors", "torch.load", "torch DCP"]:
        assert f"\n  {contender}  " in output


def test_a_loader_with_wrong_bits_is_caught(tmp_path):
    wrong = tmp_path / "tpload"
    wrong.write_text(f'#!/bin/sh\nexec "{BUILD}/tpload" "$@" --keep-fp32 lm_head\n')
    wrong.chmod(0o755)
    options = ["--scratch", tmp_path, "--workloads", "exchange", "--tpload", wrong]
    outcome = execute([*BENCHMARK, *options], os.environ, 900)
    assert outcome.status == 1
    assert "tpload: lm_head.weight is wrong or missing on rank 0" in outcome.stderr
