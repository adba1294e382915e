"""What only a load onto a GPU meets: its memory, its streams, and NCCL's start and end."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tpload
from support import devices
from support.bits import assert_ranks_hold, assert_same_bits, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import BUILD, execute, run
from support.loading import try_load
from support.models import Llama, random_tensors
from support.programs import output_of
from support.reference import slices
from support.resharding import data_ranges, reshard
from support.saved import read_ranks
from support.spy import SPY, events_in

MIB = 2**20
SMOLLM2 = Llama(9, 3, head_dim=64, ffn_multiple=256, vocabulary=49152, layers=30, tied=True)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    return devices.stand_in() if request.param == "stand-in" else devices.gpu()


def many_small_tensors():
    """In odd sizes, and with NaNs that a careless copy would change."""
    bits = torch.randint(
        -(2**15), 2**15, (1200, 15_001), generator=torch.Generator().manual_seed(0)
    )
    rows = bits.to(torch.int16).view(torch.bfloat16)
    return {f"tensor.{i}": row[i % 7 :].clone() for i, row in enumerate(rows)}


def nccl_events(log):
    return sorted(log.read_text().splitlines())


def each_rank(ranks, *events):
    return sorted(f"{event} {rank}" for event in events for rank in range(ranks))


def bytes_read_of(wanted, reads):
    return sum(
        len(range(max(read.offset, wanted.start), min(read.offset + read.size, wanted.stop)))
        for read in reads
    )


def test_many_small_tensors_keep_every_bit(load, folder, card):
    tensors = many_small_tensors()
    assert_ranks_hold(load(write_safetensors(folder, tensors), device=card).ranks, [tensors])


def test_a_model_of_smollm2s_shape_saved_unevenly_is_exchanged_among_3(
    load, folder, tmp_path, card
):
    """For a machine that cannot download the real one. The stand-in gets two layers of it."""
    model = SMOLLM2 if card.real_gpus else replace(SMOLLM2, layers=2, vocabulary=4096)
    saved = reshard(write_hf(folder, model), tmp_path / "tp2", "--tp", 2, "--uneven")
    loaded = load(saved, "--exchange", "always", ranks=3, device=card)
    assert loaded.report["transport"] == "nccl"
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 3))


def test_many_small_tensors_are_cast_beside_an_exchange(load, folder, card):
    tensors = {name: t.nan_to_num() for name, t in many_small_tensors().items()}
    options = ("--dp", 2, "--exchange", "always", "--dtype", "fp32", "--staging", "8MiB")
    loaded = load(write_safetensors(folder, tensors), *options, ranks=2, device=card)
    assert_ranks_hold(loaded.ranks, [{name: t.float() for name, t in tensors.items()}] * 2)


@pytest.mark.parametrize(("tp", "staging"), [(1, "256MiB"), (2, "1MiB")])
def test_many_replicas_relay_what_they_have_cast(load, folder, card, tp, staging):
    model, replicas = Llama(head_dim=64, layers=2), 5
    if not card.real_gpus:
        gpus = ",".join(map(str, range(tp * replicas)))
        card = devices.stand_in(TPLOAD_STAND_IN_GPUS=tp * replicas, CUDA_VISIBLE_DEVICES=gpus)
    options = ("--dp", replicas, "--exchange", "always", "--dtype", "fp32", "--staging", staging)
    loaded = load(write_hf(folder, model), *options, "--verify", ranks=tp * replicas, device=card)
    expected = slices(model.hf_tensors(), model, tp, dtype=torch.float32)
    assert_ranks_hold(loaded.ranks, expected * replicas)
    assert loaded.report["bytes_read"] == byte_count(model.hf_tensors())


def test_stand_in_default_staging_leaves_336_of_512_mib_to_nccl(folder):
    """The stand-in itself holds NCCL's buffers to that. The model fills every lane."""
    weights = 256 * MIB
    write_safetensors(folder, {"weight": torch.zeros(weights, dtype=torch.uint8)})

    def load_with(spare):
        device = devices.stand_in(TPLOAD_STAND_IN_MEMORY=weights + spare)
        return try_load(folder, "--dp", 2, "--exchange", "always", ranks=2, device=device)

    load_with((512 - 336) * MIB).succeeded()
    load_with(16 * MIB).failed(1, "out of memory")


@pytest.mark.parametrize(
    ("exchange", "events"), [("always", ("init", "destroy")), ("auto", ()), ("never", ())]
)
def test_stand_in_nccl_starts_only_for_an_exchange_that_repays_it(
    folder, tmp_path, exchange, events
):
    (log := tmp_path / "log").touch()
    device = devices.stand_in(TPLOAD_STAND_IN_LOG=log)
    try_load(write_hf(folder, Llama()), "--exchange", exchange, ranks=3, device=device).succeeded()
    assert nccl_events(log) == each_rank(3, *events)


def fail_to_start_nccl(checkpoint, scratch, fault, words):
    """Gives each rank's reads."""
    log = scratch / "log"
    device = devices.stand_in(TPLOAD_STAND_IN_NCCL=fault, TPLOAD_STAND_IN_LOG=log)
    outcome = run(
        *("load", checkpoint, "--exchange", "always", "--timeout", 8, "--staging", "16MiB"),
        ranks=2,
        rank_environment=lambda rank: device.environment | SPY | {"SPY_LOG": scratch / f"{rank}"},
    )
    outcome.failed(1, words, "Slurm", "--gpu-bind=none")
    # A rank that is late may hear of the failure before it starts NCCL.
    assert {line.split()[0] for line in log.read_text().splitlines()} == {"init", "abort"}
    return [events_in(scratch / f"{rank}", "read") for rank in range(2)]


def test_stand_in_nccl_that_refuses_to_connect_is_aborted(folder, tmp_path):
    fail_to_start_nccl(write_hf(folder, Llama()), tmp_path, "refuse", "starting NCCL failed")


def test_stand_in_a_ranks_own_rows_do_not_wait_for_nccl(folder, tmp_path):
    model = Llama(head_dim=64, layers=1)
    write_safetensors(folder, model.hf_tensors(), model.hf_config())
    reads = fail_to_start_nccl(folder, tmp_path, "hang", "is still starting NCCL")
    stored = data_ranges(folder / "model.safetensors")
    for name in ["mlp.gate_proj", "mlp.up_proj", "self_attn.q_proj"]:
        rows = stored[f"model.layers.0.{name}.weight"]
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        assert list(map(bytes_read_of, halves, reads)) == list(map(len, halves)), name


@pytest.mark.parametrize("io", ["direct", "buffered"])
def test_a_cold_chunk_takes_one_read(load, folder, card, io):
    tensors = random_tensors({f"weight.{i}": (3, 1024, 1024) for i in range(3)}, torch.float32)
    loaded = load(write_safetensors(folder, tensors), "--io", io, device=card)
    assert loaded.report["read_calls"] == byte_count(tensors) // (4 * MIB)
    assert_ranks_hold(loaded.ranks, [tensors])


@pytest.mark.parametrize("exchange", ["auto", "always", "never"])
def test_verify_reads_back_what_the_gpus_hold(folder, card, exchange):
    write_meta(folder, Llama(head_dim=16), 2)
    options = ("--verify", "--exchange", exchange, "--dtype", "fp16", "--staging", "1MiB")
    try_load(folder, *options, ranks=3, device=card).succeeded()


def test_the_back_end_links_torchs_nccl_and_no_libtorch(tmp_path):
    """Not even where a cluster's module has put another NCCL first."""
    back_end = BUILD / "libtpload_cuda.so"
    if not back_end.exists():
        pytest.skip("this build is CPU-only")
    shutil.copy(BUILD / "libtpload_core.so", tmp_path / "libnccl.so.2")
    linked = output_of("ldd", back_end, environment=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    (of_torch,) = set(re.findall(r"/\S*/libnccl\.so\S*", Path("/proc/self/maps").read_text()))
    assert Path(of_torch).samefile(re.search(r"libnccl\.so\.2 => (\S+)", linked)[1])
    assert not re.search(r"lib(torch|c10)", linked)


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
def test_record_stream_holds_a_loaded_tensors_memory_back(folder):
    devices.gpu()
    write_safetensors(folder, random_tensors({"weight": (2048, 2048)}, torch.float32))
    tensor = tpload.load(folder, device="cuda:0")["weight"]
    address, other = tensor.data_ptr(), torch.cuda.Stream(0)
    with torch.cuda.stream(other):
        torch.cuda._sleep(4 * 10**9)
    tensor.record_stream(other)
    del tensor
    fresh = [torch.empty(2048, 2048, device="cuda:0") for _ in range(8)]
    assert address not in [each.data_ptr() for each in fresh]
    other.synchronize()


def sanitize(*command):
    """Without torch's cache each of Python's tensors is a cudaMalloc, so that an overrun shows."""
    devices.gpu()
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    tool = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", 99]
    tool += ["--report-api-errors", "no"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    outcome = execute([*tool, *command], environment, deadline=200)
    said = outcome.stdout + outcome.stderr
    if refusal := re.search(
        r"Device not supported|Failed to initialize.*|Unable to attach.*", said
    ):
        pytest.skip(f"compute-sanitizer cannot run here: {refusal[0]}")
    assert outcome.status == 0, said
    assert "ERROR SUMMARY: 0 errors" in outcome.stdout


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_in_the_command(folder, tmp_path):
    model = Llama(layers=8)
    write_meta(folder, model, 3, embedding_axis=1)
    options = ["--device", "cuda", "--staging", "1MiB", "--verify", "--save", tmp_path / "saved"]
    sanitize(BUILD / "tpload", "load", folder, *options)
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(model.meta_tensors(), model, 1))


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_in_a_cast_from_python(folder, tmp_path):
    model = Llama(layers=8)
    write_meta(folder, model, 3, embedding_axis=1)
    program = """
import sys, tpload
tpload.save(tpload.load(sys.argv[1], device="cuda:0", dtype="fp32", staging="1MiB"), sys.argv[2])
"""
    sanitize(sys.executable, "-c", program, folder, tmp_path / "saved")
    expected = slices(model.meta_tensors(), model, 1, dtype=torch.float32)
    assert_ranks_hold(read_ranks(tmp_path / "saved"), expected)
