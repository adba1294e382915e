"""The benchmark still runs, and its check of the bits can fail. Nothing here looks at a time."""

import os
import re
import sys

import pytest

from support.command import BUILD, execute
from support.programs import ROOT, output_of
from support.web_server import require_s3_server

pytestmark = pytest.mark.long

BENCHMARK = [sys.executable, ROOT / "bench" / "run.py", "--tiny", "--repeats", "1"]


def test_every_kind_of_workload_runs(tmp_path):
    workloads = ["cast", "merge", "redistribute", "experts"]
    output = output_of(*BENCHMARK, "--scratch", tmp_path, "--workloads", *workloads, deadline=900)
    for contender in ["tpload", "the limit", "safetensors", "torch.load", "torch DCP"]:
        assert f"\n  {contender}  " in output
    assert len(re.findall(r"\n  safetensors pread +\d", output)) == 2
    assert len(re.findall(r"\n  safetensors prefetch +not run: needs a GPU", output)) == 2


def test_a_loader_with_wrong_bits_is_caught(tmp_path):
    wrong = tmp_path / "tpload"
    wrong.write_text(f'#!/bin/sh\nexec "{BUILD}/tpload" "$@" --keep-fp32 lm_head\n')
    wrong.chmod(0o755)
    options = ["--scratch", tmp_path, "--workloads", "exchange", "--tpload", wrong]
    outcome = execute([*BENCHMARK, *options], os.environ, 900)
    assert outcome.status == 1
    assert "tpload: lm_head.weight is wrong or missing on rank 0" in outcome.stderr


def test_from_pretrained_is_timed_against_transformers(tmp_path):
    command = [sys.executable, ROOT / "bench" / "pretrained.py", "--tiny", "--repeats", "1"]
    on_host = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = output_of(*command, "--scratch", tmp_path, environment=on_host)
    assert output.count("\n  tpload  ") == output.count("\n  transformers, in memory  ") == 2


def test_a_load_from_s3_is_timed_against_a_download(tmp_path):
    require_s3_server()
    command = [sys.executable, ROOT / "bench" / "remote.py", "--tiny", "--repeats", "1"]
    output = output_of(*command, "--scratch", tmp_path)
    assert output.count("\n  tpload  ") == output.count("\n  s5cmd cp, then tpload  ") == 1


def test_a_transfer_is_timed_against_a_bare_exchange(tmp_path):
    command = [sys.executable, ROOT / "bench" / "transfer.py", "--tiny", "--repeats", "1"]
    output = output_of(*command, "--scratch", tmp_path)
    assert output.count("\n  tpload  ") == output.count("\n  bare exchange  ") == 1
