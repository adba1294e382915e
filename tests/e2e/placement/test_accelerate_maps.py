"""For one process, the planner gives the map of the installed accelerate."""

import json
import random
from collections import Counter

import pytest
import torch
from accelerate import dispatch_model
from accelerate.utils import compute_module_sizes, get_balanced_memory, infer_auto_device_map

from support.loading import try_load
from support.planning import device_of, max_memory, plan, read_offloaded
from support.transformers_models import CONFIGS, build

STRATEGIES = ["sequential", "balanced", "balanced_low_0"]


def special_dtypes(model, dtype):
    kept = set(model._keep_in_fp32_modules or []) if dtype == torch.float16 else set()
    return {n: torch.float32 for n, _ in model.named_parameters() if kept & set(n.split("."))}


def accelerates_map(model, strategy, budgets, no_split, dtype):
    settings = {
        "no_split_module_classes": no_split,
        "dtype": dtype,
        "special_dtypes": special_dtypes(model, dtype),
    }
    if strategy != "sequential":
        low_zero = strategy == "balanced_low_0"
        budgets = get_balanced_memory(model, dict(budgets), low_zero=low_zero, **settings)
    return infer_auto_device_map(model, dict(budgets), offload_buffers=True, **settings)


def random_budgets(generator, total):
    gpus = generator.randint(0, 4)
    devices = [*range(gpus), *(["cpu"] if gpus == 0 or generator.random() < 0.6 else [])]
    scale = generator.choice([1, 2, 4]) * total / len(devices)
    return {device: int(generator.uniform(0.2, 1) * scale) for device in devices}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("rounds", [20, pytest.param(200, marks=pytest.mark.long)])
def test_random_budgets_give_accelerates_map(tmp_path, name, rounds):
    model = build(name)
    model.config.save_pretrained(tmp_path)
    generator = random.Random(f"{name} {rounds}")
    devices_seen = set()
    for _ in range(rounds):
        dtype = generator.choice([torch.float16, torch.bfloat16, torch.float32])
        strategy = generator.choice(STRATEGIES)
        # Mixtral's modules within a layer are not those of its checkpoints.
        whole_layers = name == "mixtral" or generator.random() < 0.7
        no_split = list(model._no_split_modules) if whole_layers else []
        sizes = compute_module_sizes(model, dtype, special_dtypes(model, dtype))
        budgets = random_budgets(generator, sizes[""])
        options = [
            *("--dtype", dtype, "--device-map", strategy, *max_memory(budgets)),
            *("--offload-dir", tmp_path / "unused", *([] if no_split else ["--no-split", "none"])),
        ]
        planned = plan(tmp_path, *options)
        expected = accelerates_map(model, strategy, budgets, no_split, dtype)

        for tensor, _ in model.named_parameters(remove_duplicate=False):
            assert device_of(tensor, planned["device_map"]) == device_of(tensor, expected), options
        used = Counter()
        for tensor, _ in [*model.named_parameters(), *model.named_buffers()]:
            used[device_of(tensor, planned["device_map"])] += sizes[tensor]
        assert {d["device"]: d["bytes"] for d in planned["devices"] if d["bytes"]} == used, options
        assert all(used[device] <= budget for device, budget in budgets.items()), options
        devices_seen |= set(used)
    assert {0, 1, "cpu", "disk"} <= devices_seen


def test_a_widened_model_is_counted_at_its_new_size(folder):
    """accelerate counts fp16 weights at two bytes even when it is asked for fp32."""
    model = build("gpt2").half()
    model.save_pretrained(folder)
    stored = compute_module_sizes(model)[""]
    budgets = {0: stored * 3 // 2, 1: stored * 2}
    planned = plan(folder, "--dtype", "fp32", "--device-map", "sequential", *max_memory(budgets))
    first, second = (device["bytes"] for device in planned["devices"])
    assert first + second == 2 * stored
    assert 0 < first <= budgets[0]


@pytest.mark.parametrize("name", ["llama-tied", "t5-gated"])
def test_accelerate_runs_a_model_from_the_offload_folder(tmp_path, folder, name):
    model = build(name)
    model.save_pretrained(folder)
    offload = tmp_path / "offload"
    try_load(folder, "--device-map", json.dumps({"": "disk"}), "--offload-dir", offload).succeeded()
    assert read_offloaded(offload).keys() == model.state_dict().keys()

    tokens = torch.arange(12)[None]
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "t5" in name else {})
    empty = build(name)
    for parameter in empty.parameters():
        parameter.data.zero_()
    device_map = dict.fromkeys(dict(empty.named_children()), "disk")
    index = json.loads((offload / "index.json").read_text())
    empty = dispatch_model(
        empty, device_map, "cpu", offload_dir=offload, offload_index=index, force_hooks=True
    )
    with torch.no_grad():
        torch.testing.assert_close(empty(**inputs).logits, model(**inputs).logits)
