"""Options, the report, and what the command prints."""

import json
import os
import pty
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf
from support.command import BUILD, execute, run
from support.loading import try_load
from support.models import Llama
from support.programs import mpirun
from support.reference import slices

MODEL = Llama()
PROGRESS_BAR = re.compile(r"\r[^\r\n]*\d+%")


@pytest.fixture
def checkpoint(folder):
    return write_hf(folder, MODEL)


def test_report(load, checkpoint, device):
    report = load(checkpoint, "--exchange", "always", ranks=3, device=device).report
    assert report["seconds"] > 0
    assert report["transport"] == device.transport
    assert report["phases"].keys() >= {"open", "plan", "read", "exchange", "place"}
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2]
    assert report["bytes_read"] == byte_count(MODEL.hf_tensors())
    for total in ["bytes_read", "read_calls", "bytes_from_storage"]:
        assert report[total] == sum(rank[total] for rank in report["ranks"])
    for rank, tensors in zip(report["ranks"], slices(MODEL.hf_tensors(), MODEL, 3), strict=True):
        assert rank["host"].split(".")[0] == socket.gethostname().split(".")[0]
        assert rank["device"].startswith(device.option)
        assert rank["bytes_placed"] == byte_count(tensors)
        assert rank["peak_rss"] > 2**20


def test_lone_process_uses_no_transport(load, checkpoint):
    assert load(checkpoint).report["transport"] == "none"


def test_one_summary_on_stdout_and_nothing_on_a_piped_stderr(checkpoint):
    outcome = try_load(checkpoint, ranks=3).succeeded()
    assert len(re.findall(r"\d GB/s", outcome.stdout)) == 1
    assert "\r" not in outcome.stdout
    assert outcome.stderr == ""


def read_until_closed(terminal):
    shown = b""
    try:
        while chunk := os.read(terminal, 4096):
            shown += chunk
    except OSError:  # Linux gives EIO, not end of file, once the other side has closed.
        pass
    os.close(terminal)
    return shown.decode()


@pytest.mark.parametrize(("progress", "shown"), [("auto", True), ("never", False)])
def test_progress_bar_on_a_terminal(checkpoint, progress, shown):
    terminal, program_side = pty.openpty()
    with ThreadPoolExecutor(1) as pool:
        screen = pool.submit(read_until_closed, terminal)
        try:
            try_load(checkpoint, "--progress", progress, stderr=program_side).succeeded()
        finally:
            os.close(program_side)
    assert bool(PROGRESS_BAR.search(screen.result())) == shown


def test_progress_bar_under_mpirun_is_gone_before_the_summary(checkpoint):
    on_a_terminal = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"
    command = [*mpirun(2), BUILD / "tpload", "load", checkpoint, "--device", "cpu"]
    for _ in range(5):
        screen = execute([sys.executable, "-c", on_a_terminal, *command], os.environ, 60).stdout
        before, _, after = screen.partition("Loaded")
        assert PROGRESS_BAR.search(before)
        assert re.search(r"\r +\r$", before)
        assert "%" not in after


def test_progress_bar_can_be_forced_onto_a_pipe(checkpoint):
    outcome = try_load(checkpoint, "--progress", "always", ranks=2).succeeded()
    assert PROGRESS_BAR.search(outcome.stderr)


@pytest.mark.parametrize(
    ("flags", "dtype"), [((), torch.float16), (("--dtype", "fp32"), torch.float32)], ids=str
)
def test_config_file_gives_options_and_flags_win(load, checkpoint, tmp_path, flags, dtype):
    job = tmp_path / "job.json"
    job.write_text(json.dumps({"dtype": "fp16", "dp": 2, "uneven": True, "staging": "1MiB"}))
    loaded = load(checkpoint, *flags, "--config", job, ranks=2)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, tp=1, dp=2, dtype=dtype))


@pytest.mark.parametrize(("text", "named"), [('{"dtpye": "fp16"}', "dtpye"), ("{", "job.json")])
def test_wrong_config_file_is_refused(checkpoint, tmp_path, text, named):
    (tmp_path / "job.json").write_text(text)
    try_load(checkpoint, "--config", tmp_path / "job.json").failed(2, named)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("exchange", "sometimes"),
        ("io", "psychic"),
        ("staging", "lots"),
        ("dp", -1),
    ],
)
def test_wrong_value_is_refused_by_name(checkpoint, option, value):
    assert re.search(rf"\b{option}\b", try_load(checkpoint, f"--{option}", value).failed(2))


def test_unknown_option_is_reported_once_per_job(checkpoint):
    try_load(checkpoint, "--frobnicate", ranks=3).failed(2, "--frobnicate")


@pytest.mark.parametrize("command", [(), ("load",), ("inspect",)], ids=str)
def test_help_gives_examples(command):
    text = run(*command, "--help").succeeded().stdout
    assert re.search(r"tpload (load|inspect) \S", text.partition("Example")[2])
