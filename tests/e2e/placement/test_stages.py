"""Loading under a device map: pipeline stages, several GPUs in one process, and offload."""

import json
import random

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.devices import CPU, stand_in
from support.loading import try_load
from support.models import Gpt2, Llama, random_tensors
from support.planning import counts, device_of, max_memory, plan, read_offloaded
from support.reference import slices

EMBEDDING = "model.embed_tokens.weight"
SMALL_STAGING = ("--staging", "1MiB")


def report_of(tmp_path, folder, *options, **job):
    path = tmp_path / "report.json"
    try_load(folder, *options, "--report", path, **job).succeeded()
    return json.loads(path.read_text())


def held_on(device, tensors, device_map, tied=False):
    names = {name for name in tensors if device_of(name, device_map) == device}
    if tied and device_of("lm_head.weight", device_map) == device:
        names.add(EMBEDDING)
    return {name: tensors[name] for name in names}


def staged_slices(model, device_map, tp, pp, dp=1):
    parts = slices(model.hf_tensors(), model, tp)
    return [held_on(s, part, device_map, model.tied) for s in range(pp) for part in parts] * dp


@pytest.mark.parametrize("tied", [False, True])
def test_five_layers_on_two_stages(load, folder, device, tied):
    model = Llama(layers=5, tied=tied, vocabulary=51)
    loaded = load(write_hf(folder, model, files=3), "--pp", 2, ranks=4, device=device)
    first = ["model.embed_tokens", *(f"model.layers.{layer}" for layer in range(3))]
    device_map = {"": 1} | dict.fromkeys(first, 0)
    assert_ranks_hold(loaded.ranks, staged_slices(model, device_map, 2, 2))


def test_a_staged_save_loads_at_another_mesh(load, folder):
    model = Llama(layers=5, tied=True)
    saved = load(write_hf(folder, model), "--pp", 2, ranks=2).folder
    assert_ranks_hold(load(saved, ranks=3).ranks, slices(model.hf_tensors(), model, 3))


@pytest.mark.parametrize("exchange", ["always", "never"])
def test_a_rank_reads_only_its_own_stage(load, folder, exchange):
    write_meta(folder, Llama(layers=4), 2)
    loaded = load(folder, "--pp", 3, "--exchange", exchange, ranks=3)
    assert counts(loaded.report["ranks"], "bytes_read", "bytes_sent") == [
        [byte_count(held), 0] for held in loaded.ranks
    ]


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(5, 40))]
)
def test_a_job_loads_what_was_planned_within_its_budgets(load, folder, seed):
    generator = random.Random(seed)
    tp, pp, dp = [(2, 2, 1), (1, 3, 1), (1, 2, 2), (2, 2, 1), (3, 2, 1)][seed % 5]
    model = Llama(layers=generator.randint(4, 7), tied=seed % 2 == 0, vocabulary=701)
    write_hf(folder, model, files=generator.randint(1, 3))
    share = byte_count(model.hf_tensors()) / tp / pp
    budgets = {stage: int(share * generator.uniform(1.4, 2.2)) for stage in range(pp)}
    options = [
        *("--tp", tp, "--dp", dp, *max_memory(budgets), *SMALL_STAGING),
        *("--device-map", generator.choice(["auto", "sequential", "balanced_low_0"])),
        *("--exchange", generator.choice(["always", "never"])),
    ]
    planned = plan(folder, "--pp", pp, *options)
    loaded = load(folder, *options, ranks=tp * pp * dp)
    assert_ranks_hold(loaded.ranks, staged_slices(model, planned["device_map"], tp, pp, dp))
    keys = ("rank", "bytes_read", "bytes_placed")
    assert counts(loaded.report["ranks"], *keys) == counts(planned["ranks"], *keys)
    for rank, held in enumerate(loaded.ranks):
        assert planned["ranks"][rank]["bytes_placed"] == byte_count(held)
        assert byte_count(held) <= budgets[rank // tp % pp]


def test_one_process_holds_all_stages(load, folder, device):
    if device.real_gpus in (1, 2):
        pytest.skip("it needs three GPUs")
    model = Llama(layers=6, tied=True)
    layer = byte_count(model.hf_tensors()) // 6
    budgets = {0: layer * 7 // 2, 2: layer * 5 // 2, "cpu": layer * 6}
    options = ["--device-map", "sequential", *max_memory(budgets)]
    loaded = load(write_hf(folder, model), *options, device=device)
    assert_ranks_hold(loaded.ranks, [model.hf_tensors()])
    [rank] = loaded.report["ranks"]
    assert rank["device"] == ("cpu" if device is CPU else "cuda:0,cuda:2,cpu")
    keys = ("bytes_read", "bytes_placed")
    assert counts([rank], *keys) == counts(plan(folder, *options)["ranks"], *keys)


def test_stand_in_auto_spreads_over_free_gpu_memory(load, folder):
    """No card could take the model alone, and the stand-in fails any allocation beyond its size."""
    model = Llama(layers=6, head_dim=12)
    card = byte_count(model.hf_tensors()) // 2 + 2**20
    gpus = stand_in(CUDA_VISIBLE_DEVICES="0,1,2", TPLOAD_STAND_IN_MEMORY=card)
    write_hf(folder, model)
    try_load(folder, *SMALL_STAGING, device=gpus).failed(2, "does not fit", "free", "--tp 2")
    loaded = load(folder, "--device-map", "auto", *SMALL_STAGING, device=gpus)
    assert_ranks_hold(loaded.ranks, [model.hf_tensors()])
    assert loaded.report["ranks"][0]["device"] == "cuda:0,cuda:1,cuda:2"


def test_stand_in_stage_without_a_gpu_is_refused(folder):
    gpus = stand_in(CUDA_VISIBLE_DEVICES="0,1")
    write_hf(folder, Llama())
    try_load(folder, "--device-map", '{"": 2}', device=gpus).failed(2, "stage 2", "2 GPUs")


@pytest.mark.parametrize("ranks", [1, 2])
def test_auto_without_budgets_fills_host_memory(load, folder, ranks):
    model = Llama()
    loaded = load(write_hf(folder, model), "--device-map", "auto", ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, ranks))


def test_cpu_modules_belong_to_the_last_stage(load, tmp_path, folder, device):
    model = Llama(layers=3, tied=True)
    device_map = {"model": 0, "model.layers.1": 1, "model.layers.2": "cpu", "lm_head": "cpu"}
    path = tmp_path / "map.json"
    path.write_text(json.dumps(device_map))
    options = ["--tp", 2, "--device-map", path, "--exchange", "always"]
    loaded = load(write_hf(folder, model), *options, ranks=4, device=device)
    by_stage = {module: 1 if home == "cpu" else home for module, home in device_map.items()}
    assert_ranks_hold(loaded.ranks, staged_slices(model, by_stage, 2, 2))
    keys = ("bytes_read", "bytes_placed")
    assert counts(loaded.report["ranks"], *keys) == counts(plan(folder, *options)["ranks"], *keys)


def test_each_rank_offloads_its_own_slices(tmp_path, folder):
    """The embedding is padded, and larger than the staging buffer; attention is fused."""
    model = Gpt2(vocabulary=30001)
    offload = tmp_path / "offload"
    device_map = {"": "disk", "transformer.h.0": 0, "transformer.h.1.mlp": 1}
    options = [
        *("--tp", 2, "--dtype", "bf16", *SMALL_STAGING, "--exchange", "always"),
        *("--device-map", json.dumps(device_map), "--offload-dir", offload),
    ]
    report = report_of(tmp_path, write_hf(folder, model), *options, ranks=4)
    expected = [
        held_on("disk", part, device_map) | {"lm_head.weight": part["transformer.wte.weight"]}
        for part in slices(model.hf_tensors(), model, 2, dtype=torch.bfloat16)
    ]
    assert sorted(path.name for path in offload.iterdir()) == ["rank-2", "rank-3"]
    assert_ranks_hold([read_offloaded(offload / f"rank-{rank}") for rank in (2, 3)], expected)
    keys = ("bytes_read", "bytes_placed")
    assert counts(report["ranks"], *keys) == counts(plan(folder, *options)["ranks"], *keys)


def test_an_offload_folder_never_lists_an_unfinished_file(tmp_path, folder):
    tensors = random_tensors({"a.weight": (3, 5), "b.weight": (7,), "b.scalar": ()}, torch.float32)
    tensors["b.weight"][2] = 70000
    write_safetensors(folder, tensors)
    offload = tmp_path / "offload"

    def offload_module(module, *options):
        device_map = json.dumps({"": 0, module: "disk"})
        return try_load(folder, "--device-map", device_map, "--offload-dir", offload, *options)

    offload_module("a").succeeded()
    offload_module("b").succeeded()
    assert_ranks_hold([read_offloaded(offload)], [tensors])
    offload_module("b", "--dtype", "fp16").failed(1, "b.weight")
    assert_ranks_hold([read_offloaded(offload)], [{"a.weight": tensors["a.weight"]}])

    (offload / "index.json").write_text('{"notes": "mine"}')
    offload_module("a").failed(2, "index.json", "--offload-dir")
    assert (offload / "index.json").read_text() == '{"notes": "mine"}'


def test_a_name_with_a_slash_is_not_offloaded(tmp_path, folder):
    write_safetensors(folder, {"dense/kernel": torch.ones(2)})
    options = ["--device-map", '{"": "disk"}', "--offload-dir", tmp_path / "offload"]
    try_load(folder, *options).failed(2, "'dense/kernel'", "disk")


def test_stages_asked_with_pp_need_ranks(folder):
    try_load(write_hf(folder, Llama()), "--pp", 2).failed(2, "mpirun -np 2", "--max-memory")
