"""One rank goes wrong, and the whole job ends with one message."""

import dataclasses
import json
import signal

import pytest
import torch

from support import devices
from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import ERROR
from support.faults import HOST, Fault, inject, inject_stall, temporary_files
from support.loading import try_load
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama(head_dim=8)
READING = ("--io", "buffered", "--staging", "1MiB")
long = pytest.mark.long


@pytest.fixture
def source(folder):
    """Each of three ranks reads one file's header."""
    return write_hf(folder, MODEL, files=3)


def fired(trial):
    assert trial.fired, trial.outcome.stderr
    return trial.outcome


@pytest.mark.parametrize("effect", ["short", "transient"])
def test_short_reads_and_passing_errors_do_no_harm(source, tmp_path, effect):
    out = tmp_path / "out"
    fired(inject([Fault("read", effect, 1)], "load", source, *READING, "--save", out)).succeeded()
    assert_ranks_hold(read_ranks(out), slices(MODEL.hf_tensors(), MODEL, 3))


@pytest.mark.parametrize("effect", ["short", "error"])
def test_a_spoiled_scattered_read_is_made_again(folder, tmp_path, effect):
    model = Llama(heads=4, kv_heads=4, head_dim=128, layers=1, dtype=torch.float32)
    options = ("--io", "cached", "--exchange", "always", "--save", tmp_path / "out")
    trial = inject(
        [Fault("scatter", effect, 1)], "load", write_hf(folder, model), *options, ranks=2
    )
    trial.outcome.succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "out"), slices(model.hf_tensors(), model, 2))
    assert trial.fired


def test_a_failed_read_ends_all_ranks(source, device):
    trial = inject([Fault("read", "error", 2, 1)], "load", source, *READING, device=device)
    fired(trial).failed(1, f"rank 2 on {HOST}", ".safetensors", "Input/output", "3 retries")


def test_retries_are_bounded(source):
    options = (*READING, "--threads", 1)
    trial = inject([Fault("read", "error")], "load", source, *options, ranks=1, census=True)
    fired(trial).failed(1, trial.logs[0].file, "Input/output")
    assert trial.logs[0].calls["read"] == 4


@pytest.mark.parametrize("io", ["cached", "direct"])
def test_a_file_cut_short_under_the_readers(source, io):
    fault = Fault("read" if io == "direct" else "exchange", "truncate", 1)
    options = ("--io", io, "--staging", "1MiB", "--exchange", "always")
    message = fired(inject([fault], "load", source, *options)).failed(1, ".safetensors")
    assert "cut short" in message or "changed" in message


@pytest.mark.parametrize(
    ("stuck", "failing"),
    [(Fault("exchange", "hang", 0), 2), pytest.param(Fault("read", "hang", 1), 0, marks=long)],
    ids=["rank 0 itself", "a reader"],
)
def test_a_failure_is_told_while_another_rank_is_stuck(source, stuck, failing):
    # The default timeout lies far beyond the test's deadline.
    trial = inject([stuck, Fault("read", "pause error", failing)], "load", source, *READING)
    fired(trial).failed(1, f"rank {failing} on {HOST}", "Input/output")


def test_a_failed_allocation_ends_all_ranks(source):
    trial = inject([Fault("allocate", "error", 1)], "load", source)
    fired(trial).failed(1, f"rank 1 on {HOST}", "cannot allocate")


@pytest.mark.parametrize(
    ("point", "rank", "phase"),
    [
        pytest.param("read", 1, "load", marks=long),
        ("read", 0, "load"),
        ("init", 0, "start"),
        pytest.param("init", 2, "start", marks=long),
        pytest.param("join", 1, "start", marks=long),
        pytest.param("header", 0, "open", marks=long),
        pytest.param("plan", 2, "plan", marks=long),
        pytest.param("close", 0, "finish", marks=long),
        pytest.param("finalize", 0, "finish", marks=long),
        pytest.param("finalize", 1, "finish", marks=long),
    ],
)
def test_a_stopped_rank_is_named_with_the_phase(source, point, rank, phase):
    trial = inject_stall(Fault(point, "stop", rank), "load", source, *READING)
    fired(trial).failed(1, f"phase '{phase}'", f"no answer from rank {rank}")


@long
def test_a_job_that_is_suspended_past_its_timeout_goes_on(source, tmp_path):
    out, timeout = tmp_path / "out", 6
    faults = [Fault("read", "stop", rank) for rank in range(3)]
    options = (*READING, "--exchange", "never", "--timeout", timeout, "--save", out)
    fired(inject(faults, "load", source, *options, resume_after=2 * timeout)).succeeded()
    assert_ranks_hold(read_ranks(out), slices(MODEL.hf_tensors(), MODEL, 3))


def test_a_hung_read_is_named(source):
    trial = inject_stall(Fault("read", "hang", 1), "load", source, *READING)
    fired(trial).failed(1, "phase 'load'", f"rank 1 on {HOST} is still reading")


def test_a_lone_process_does_not_hang_on_a_header(source):
    trial = inject_stall(Fault("header", "hang"), "load", source, ranks=1)
    fired(trial).failed(1, "phase 'open'", "is stuck")


def test_a_killed_rank_ends_the_job(source, device):
    trial = inject([Fault("read", "kill", 1)], "load", source, *READING, device=device)
    assert fired(trial).status == 128 + signal.SIGKILL


@pytest.mark.parametrize("effect", ["pause error", pytest.param("stop", marks=long)])
def test_stand_in_communicators_are_aborted(source, tmp_path, effect):
    log, fault = tmp_path / "nccl", Fault("read", effect, 1, 1)
    device = devices.stand_in(TPLOAD_STAND_IN_LOG=log)
    options = (*READING, "--exchange", "always", "--timeout", 8)
    fired(inject([fault], "load", source, *options, device=device, grace=True)).failed(1, "rank 1")
    assert {"init 0", "init 2", "abort 0", "abort 2"} <= set(log.read_text().splitlines())


@pytest.mark.parametrize(("effect", "number"), [("term", signal.SIGTERM), ("int", signal.SIGINT)])
@pytest.mark.parametrize("point", ["read", "write"])
@pytest.mark.parametrize("verb", ["load", "reshard"])
def test_a_signal_leaves_only_the_marker(source, tmp_path, verb, point, effect, number):
    out, results = tmp_path / "out", tmp_path / "results"
    results.mkdir()
    options = ("--save", out) if verb == "load" else (out,)
    options += (*READING, "--report", results / "report.json", "--trace", results / "trace.json")
    outcome = fired(inject([Fault(point, f"{effect} hang", 0, 3)], verb, source, *options, ranks=1))
    assert (outcome.status, outcome.stderr) == (-number, "")
    assert not list(results.iterdir())
    if (verb, point) == ("load", "read"):
        assert not out.exists()
    else:
        assert [path.name for path in out.iterdir()] == ["tpload.unfinished"]
        try_load(out).failed(1, "never finished")


def test_a_cancelled_job_leaves_only_the_marker(source, tmp_path):
    out, fault = tmp_path / "out", Fault("write", "cancel hang", 1, 3)
    outcome = fired(inject([fault], "load", source, "--save", out, grace=True))
    assert outcome.status != 0
    assert ERROR not in outcome.stderr
    assert [path.name for path in out.iterdir()] == ["tpload.unfinished"]


@pytest.mark.parametrize(("point", "number"), [("write", 0), ("write", 4), ("sync", -2)])
@pytest.mark.parametrize("effect", ["term hang", "error"])
def test_an_offload_that_is_cut_off_leaves_no_stray_file(source, tmp_path, effect, point, number):
    def offload(faults, out, **settings):
        options = ("--device-map", json.dumps({"": "disk"}), "--offload-dir", out)
        return inject(faults, "load", source, *options, ranks=1, **settings)

    out, fault = tmp_path / "out", Fault(point, effect, 0, number)
    if number < 0:
        calls = offload([], tmp_path / "whole", census=True).logs[0].calls[point]
        fault = dataclasses.replace(fault, number=calls + number)
    assert fired(offload([fault], out)).status != 0
    assert not temporary_files(out)
    assert {path.name for path in out.iterdir()} <= {"index.json"}
