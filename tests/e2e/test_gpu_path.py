"""What only a load onto a GPU meets: its memory, its streams, and NCCL's start and end."""

import os
import shutil

import pytest
import torch

import tpload
from support import devices
from support.bits import assert_ranks_hold, assert_same_bits, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import BUILD, execute
from support.loading import try_load
from support.models import Llama, random_tensors
from support.reference import slices
from support.saved import read_ranks

MIB = 2**20


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    return devices.stand_in() if request.param == "stand-in" else devices.gpu()


def many_small_tensors():
    """Enough to share slabs, in odd sizes, and with NaNs that a careless copy would change."""
    bits = torch.randint(
        -(2**15), 2**15, (1200, 15_001), generator=torch.Generator().manual_seed(0)
    )
    rows = bits.to(torch.int16).view(torch.bfloat16)
    return {f"tensor.{i}": row[i % 7 :].clone() for i, row in enumerate(rows)}


def nccl_events(log):
    return sorted(log.read_text().splitlines())


def each_rank(ranks, *events):
    return sorted(f"{event} {rank}" for event in events for rank in range(ranks))


def test_many_small_tensors_keep_every_bit(load, folder, card):
    tensors = many_small_tensors()
    assert_ranks_hold(load(write_safetensors(folder, tensors), device=card).ranks, [tensors])


def test_many_small_tensors_are_cast_beside_an_exchange(load, folder, card):
    tensors = {name: t.nan_to_num() for name, t in many_small_tensors().items()}
    options = ("--dp", 2, "--exchange", "always", "--dtype", "fp32", "--staging", "8MiB")
    loaded = load(write_safetensors(folder, tensors), *options, ranks=2, device=card)
    assert_ranks_hold(loaded.ranks, [{name: t.float() for name, t in tensors.items()}] * 2)


def test_stand_in_default_staging_leaves_half_of_512_mib_to_nccl(folder):
    """The stand-in itself holds NCCL's buffers to the other half. The model fills every lane."""
    weights = 256 * MIB
    write_safetensors(folder, {"weight": torch.zeros(weights, dtype=torch.uint8)})

    def load_with(spare):
        device = devices.stand_in(TPLOAD_STAND_IN_MEMORY=weights + spare)
        return try_load(folder, "--dp", 2, "--exchange", "always", ranks=2, device=device)

    load_with(256 * MIB).succeeded()
    load_with(16 * MIB).failed(1, "out of memory")


@pytest.mark.parametrize(("exchange", "events"), [("always", ("init", "destroy")), ("never", ())])
def test_stand_in_nccl_starts_only_for_an_exchange(folder, tmp_path, exchange, events):
    (log := tmp_path / "log").touch()
    device = devices.stand_in(TPLOAD_STAND_IN_LOG=log)
    try_load(write_hf(folder, Llama()), "--exchange", exchange, ranks=3, device=device).succeeded()
    assert nccl_events(log) == each_rank(3, *events)


@pytest.mark.parametrize(
    ("fault", "words"), [("refuse", "starting NCCL failed"), ("hang", "is still starting NCCL")]
)
def test_stand_in_nccl_that_cannot_connect_is_aborted(folder, tmp_path, fault, words):
    log = tmp_path / "log"
    device = devices.stand_in(TPLOAD_STAND_IN_NCCL=fault, TPLOAD_STAND_IN_LOG=log)
    options = ("--exchange", "always", "--timeout", 8)
    outcome = try_load(write_hf(folder, Llama()), *options, ranks=2, device=device)
    outcome.failed(1, words, "Slurm", "--gpu-bind=none")
    # A rank that is late may hear of the failure before it starts NCCL.
    assert {line.split()[0] for line in log.read_text().splitlines()} == {"init", "abort"}


@pytest.mark.gpu
def test_a_load_takes_at_most_512_mib_beyond_the_weights(folder):
    devices.gpu()
    shapes = {f"large.{i}": (4096, 4099) for i in range(16)}
    tensors = random_tensors(shapes, torch.bfloat16) | many_small_tensors()
    write_safetensors(folder, tensors)
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_reserved(0)
    weights = tpload.load(folder, device="cuda:0")
    assert torch.cuda.max_memory_reserved(0) - before <= byte_count(tensors) + 512 * MIB
    assert_ranks_hold([{name: tensor.cpu() for name, tensor in weights.items()}], [tensors])


@pytest.mark.gpu
def test_a_load_follows_the_work_on_the_current_stream(folder):
    devices.gpu()
    tensors = random_tensors({"weight": (1024, 1024)}, torch.float32)
    write_safetensors(folder, tensors)
    with torch.cuda.stream(torch.cuda.Stream(0)):
        target = torch.zeros(1024, 1024, device="cuda:0")
        tpload.load_into({"weight": target}, folder)  # What a first load sets up may wait anyway.
        torch.cuda._sleep(2 * 10**9)
        target.zero_()
        tpload.load_into({"weight": target}, folder)
    torch.cuda.synchronize(0)
    assert_same_bits(target.cpu(), tensors["weight"], "weight")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compute_sanitizer_finds_nothing(folder, tmp_path, dtype):
    """Without torch's cache each tensor is a cudaMalloc, so that an overrun shows."""
    devices.gpu()
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    model = Llama(layers=8)
    write_meta(folder, model, 3, embedding_axis=1)
    command = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", 99]
    command += ["--report-api-errors", "no", BUILD / "tpload", "load", folder, "--device", "cuda"]
    command += ["--dtype", {torch.bfloat16: "bf16", torch.float32: "fp32"}[dtype]]
    command += ["--staging", "1MiB", "--save", tmp_path / "saved"]
    outcome = execute(command, os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, deadline=900)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert "ERROR SUMMARY: 0 errors" in outcome.stdout
    expected = slices(model.meta_tensors(), model, 1, dtype=dtype)
    assert_ranks_hold(read_ranks(tmp_path / "saved"), expected)
