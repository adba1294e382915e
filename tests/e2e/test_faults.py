"""One of three ranks goes wrong while the weights are moving."""

import socket

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import BUILD, run
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

MODEL = Llama(head_dim=16)


def load_with_fault(folder, fault, device, *options, faulty_rank=1):
    spoiled = {"LD_PRELOAD": BUILD / "faults" / "libread_faults.so", "READ_FAULT": fault}
    return run(
        *(
            "load",
            write_hf(folder, MODEL),
            "--device",
            device.option,
            "--staging",
            "1MiB",
            *options,
        ),
        ranks=3,
        rank_environment=lambda rank: (
            device.rank_environment(rank, 3) | (spoiled if rank == faulty_rank else {})
        ),
        deadline=60,
    )


@pytest.mark.parametrize("fault", ["short", "transient"])
def test_short_reads_and_passing_errors_do_no_harm(folder, tmp_path, device, fault):
    load_with_fault(folder, fault, device, "--save", tmp_path / "saved").succeeded()
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.hf_tensors(), MODEL, 3))


@pytest.mark.parametrize("faulty_rank", [0, 2])
@pytest.mark.parametrize(("fault", "cause"), [("error", "Input/output"), ("end", "cut short")])
def test_a_failed_read_ends_all_ranks(folder, device, fault, cause, faulty_rank):
    outcome = load_with_fault(folder, fault, device, faulty_rank=faulty_rank)
    outcome.failed(1, f"rank {faulty_rank} on {socket.gethostname()}", "model.safetensors", cause)


@pytest.mark.parametrize(
    ("fault", "words"), [("stop", "no answer from rank 1"), ("hang", "is still reading")]
)
def test_a_rank_that_stands_still_is_named(folder, device, fault, words):
    load_with_fault(folder, fault, device, "--timeout", 3).failed(
        1, "phase 'load'", "rank 1", words
    )


def test_a_killed_rank_ends_the_job(folder, device):
    assert load_with_fault(folder, "kill", device).status != 0
