"""`tpload plan`: budgets, refusals, and what it prints."""

import json
import random
import re

import pytest
import torch

from support.bits import byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import run
from support.models import Gpt2, Llama, random_tensors
from support.planning import device_of, max_memory, plan
from support.reference import slices

MODEL = Llama(layers=6)
TOTAL = byte_count(MODEL.hf_tensors())
ROTARY_BYTES = 2 * (MODEL.head_dim // 2) * 2


def layers_by_stage(planned, layers, stages):
    homes = [device_of(f"model.layers.{n}", planned["device_map"]) for n in range(layers)]
    assert homes == sorted(homes)
    return [homes.count(stage) for stage in range(stages)]


def test_stages_are_cut_by_memory(folder):
    budgets = {0: TOTAL // 5, 1: TOTAL, 2: TOTAL // 5}
    options = ["--pp", 3, "--device-map", "auto", *max_memory(budgets)]
    assert layers_by_stage(plan(write_hf(folder, MODEL), *options), 6, 3) == [1, 4, 1]


@pytest.mark.parametrize("tied", [False, True])
def test_no_budget_is_ever_passed(tmp_path, folder, tied):
    model = Llama(layers=5, tied=tied, vocabulary=1001)
    write_hf(folder, model)
    sliced = {tp: slices(model.hf_tensors(), model, tp) for tp in (1, 2, 5)}
    generator = random.Random(tied)
    offloaded = 0
    for _ in range(60):
        tp, pp = generator.choice([1, 2, 5]), generator.randint(2, 4)
        fullest = sliced[tp][0]
        layer = sum(t.nbytes for name, t in fullest.items() if ".layers.0." in name)
        budgets = {home: int(layer * generator.uniform(1.3, 3)) for home in [*range(pp), "cpu"]}
        reserve = generator.choice([0, layer // 5])
        options = [
            *("--tp", tp, "--pp", pp, "--uneven", *max_memory(budgets), "--reserve", reserve),
            *("--device-map", generator.choice(["auto", "sequential", "balanced_low_0"])),
            *("--offload-dir", tmp_path / "unused"),
        ]
        planned = plan(folder, *options)
        device_map = planned["device_map"]
        held = {home: set() for home in [*budgets, "disk"]}
        for name in [*fullest, "lm_head.weight"]:
            stored = name if name in fullest else "model.embed_tokens.weight"
            held[device_of(name, device_map)].add(stored)
        used = {home: sum(fullest[name].nbytes for name in held[home]) for home in held}
        used[device_of("model.rotary_emb", device_map)] += ROTARY_BYTES

        assert {device["device"]: device["bytes"] for device in planned["devices"]} == {
            home: size for home, size in used.items() if size or home != "disk"
        }, options
        assert used["cpu"] <= budgets["cpu"], options
        assert all(used[stage] + reserve <= budgets[stage] for stage in range(pp)), options
        if any(".layers." in name for name in held["cpu"] | held["disk"]):
            offloaded += 1
            assert used[pp - 1] + reserve + layer <= budgets[pp - 1], options
    assert 0 < offloaded < 60


def test_a_budget_counts_the_reserve_and_the_models_own_buffers(folder):
    write_hf(folder, MODEL)
    needed = TOTAL + ROTARY_BYTES + 1000
    planned = plan(folder, "--reserve", "1KB", *max_memory({0: needed}))
    assert planned["ranks"] == [{"rank": 0, "bytes_read": TOTAL, "bytes_placed": TOTAL}]
    run("plan", folder, "--reserve", "1KB", *max_memory({0: needed - 1})).failed(2, "1 B short")


def test_the_suggested_mesh_is_the_smallest_that_fits(folder):
    write_hf(folder, MODEL)
    budget = int(TOTAL * 0.6)
    for command in ["load", "plan"]:
        message = run(command, folder, *max_memory({0: budget})).failed(2, "short")
    tp, pp = map(int, re.search(r"--tp (\d+) --pp (\d+)", message).groups())

    def fits(tp, pp):
        budgets = max_memory(dict.fromkeys(range(pp), budget))
        return (
            run("plan", folder, "--tp", tp, "--pp", pp, "--device-map=auto", *budgets).status == 0
        )

    assert fits(tp, pp)
    assert not any(fits(t, p) for t in range(1, 7) for p in range(1, 7) if t * p < tp * pp)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MODEL, ["--tp", 2, "--pp", 2, "--dp", 2, "--keep-fp32", "norm"]),
        (Llama(tied=True), ["--tp", 2, "--pp", 2, "--layout", "vllm"]),
        (Gpt2(), ["--tp", 3, "--dtype", "fp16"]),
    ],
)
def test_a_config_alone_gives_the_same_plan(folder, model, options):
    options = [*options, "--exchange", "never"]
    with_weights = plan(write_hf(folder, model, files=2), *options)
    from_file = plan(folder / "config.json", *options)
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    assert plan(folder, *options) == from_file
    assert "config.json alone" in from_file.pop("warnings")[0]
    assert with_weights.pop("warnings") == []
    assert from_file == with_weights


def test_metas_params_alone_give_the_same_map(folder):
    write_meta(folder, MODEL, 2)
    device_map = plan(folder, "--pp", 2)["device_map"]
    assert plan(folder / "params.json", "--pp", 2)["device_map"] == device_map
    assert [device_map[name] for name in ["tok_embeddings", "layers.3", "output"]] == [0, 1, 1]


def test_a_config_that_does_not_give_the_shapes_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard-of"}))
    run("plan", tmp_path).failed(2, "--model")


def test_without_an_architecture_numbered_modules_are_the_layers(folder):
    names = ["lm_head.weight", "net.embed.weight", "net.norm.weight"]
    names += [f"net.blocks.{n}.{part}.weight" for n in range(12) for part in "ab"]
    write_safetensors(folder, random_tensors(dict.fromkeys(names, (4,)), torch.float32))
    assert plan(folder, "--pp", 2)["device_map"] == {
        **{"net.embed": 0, "net.norm": 1, "lm_head": 1},
        **{f"net.blocks.{n}": n // 6 for n in range(12)},
    }


def test_a_map_knows_an_old_spelling_by_the_models_name(folder):
    config = {"model_type": "bert", "hidden_size": 8, "num_attention_heads": 2}
    shapes = {f"bert.embeddings.LayerNorm.{leaf}": (8,) for leaf in ["gamma", "beta"]}
    write_safetensors(folder, random_tensors(shapes, torch.float32), config)
    given = {"": 0, "bert.embeddings.LayerNorm.weight": "cpu"}
    assert plan(folder, "--device-map", json.dumps(given))["device_map"] == given


def test_one_process_keeps_a_tie_on_one_device(folder):
    model = Llama(tied=True)
    given = {"model": 0, "model.layers.1": "cuda:1", "lm_head": 1}
    planned = plan(write_hf(folder, model), "--device-map", json.dumps(given))
    assert planned["device_map"] == {"model": 0, "model.layers.1": 1, "lm_head": 0}
    assert "'lm_head.weight' is tied" in planned["warnings"][0]
    assert planned["ranks"][0]["bytes_placed"] == byte_count(model.hf_tensors())


def test_a_bad_request_is_refused(folder):
    run("plan", write_hf(folder, MODEL), "--max-memory", "0=1TB").failed(2, "'1TB'", "GiB")


def test_the_table_has_a_bar_for_each_device_and_the_fused_order(folder):
    write_hf(folder, MODEL)
    options = ["--pp", 2, "--layout", "megatron", *max_memory({0: TOTAL, 1: 2 * TOTAL})]
    text = run("plan", folder, *options).succeeded().stdout
    bars = re.findall(r"^stage \d +\[(#*)(\.*)\]", text, re.MULTILINE)
    assert [len(full) / len(full + free) for full, free in bars] == pytest.approx(
        [0.5, 0.25], abs=0.05
    )
    assert "decoder.layers.3-5" in text
    assert "linear_qkv: q_proj | k_proj | v_proj, interleaved" in text


def test_planning_loads_no_mpi_cuda_or_torch(folder):
    write_hf(folder, MODEL)
    options = ["--pp", 2, "--device-map", "auto"]
    outcome = run("plan", folder, *options, rank_environment=lambda _: {"LD_DEBUG": "files"})
    libraries = re.findall(r"file=\S*?(lib[\w+]+)\.so", outcome.succeeded().stderr)
    assert "libtpload_core" in libraries
    assert not [name for name in libraries if re.search("mpi|cuda|nccl|torch", name)]
