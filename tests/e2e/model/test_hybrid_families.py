"""The hybrid and multimodal families, against what transformers builds and saves."""

import json
import re

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.command import WARNING, run
from support.hybrid_families import (
    SETTINGS,
    build,
    published_config,
    random_model,
    write_published,
)
from support.planning import device_of, max_memory, plan
from support.quantized import Fp8
from support.resharding import read_hf, reshard
from support.saved import read_ranks

QUICK = ("qwen3_5_moe", "nemotron_h")
FAMILIES = [pytest.param(f, marks=() if f in QUICK else pytest.mark.long) for f in SETTINGS]

_FLAT = {"model.visual": "visual", "model.language_model": "model"}
ON_DISK = {"qwen2_vl": _FLAT, "qwen2_5_vl": _FLAT, "nemotron_h": {"model.": "backbone."}}

# The settings of Qwen3.5-35B-A3B.
QWEN3_5_35B = {
    "text_config": {
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 10,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "mtp_num_hidden_layers": 1,
    },
    "vision_config": {
        "model_type": "qwen3_5_moe",
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [],
    },
    "tie_word_embeddings": False,
}


def untied_state(model):
    tied = model.all_tied_weights_keys
    return {name: each for name, each in model.state_dict().items() if name not in tied}


def elements(tensors):
    return sum(each.numel() for each in tensors)


def split_in_two(folder, *options):
    """The ranks' tensors. There must be no warning, and they must merge back bit for bit."""
    split = folder.with_name(f"{folder.name}_split")
    assert WARNING not in run("reshard", folder, split, "--tp", 2, *options).succeeded().stderr
    merged = reshard(split, folder.with_name(f"{folder.name}_merged"), "--tp", 1)
    assert_ranks_hold(read_ranks(merged), [read_hf(folder)])
    return read_ranks(split)


def in_layout(folder, layout):
    out = folder.with_name(f"{folder.name}_{layout}")
    return read_ranks(reshard(folder, out, "--layout", layout))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_published_and_saved_folders_split_and_merge(family, folder):
    split_in_two(write_published(family, folder))
    saved = folder.with_name("saved")
    random_model(family).save_pretrained(saved)
    split_in_two(saved)


@pytest.mark.parametrize("family", FAMILIES)
def test_state_dict_is_read_and_written(family, folder):
    model = random_model(family)
    model.save_pretrained(folder)
    state = untied_state(model)
    if state.keys() != read_hf(folder).keys():
        assert_ranks_hold([in_layout(folder, "hf5_module")], [state])
    split_in_two(write_safetensors(folder.with_name("state"), state, model.config.to_dict()))


def write_empty(folder, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.numel()]
        header[name] = {"dtype": "F8_E4M3", "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)  # A hole, which takes no room on disk.


def default_settings(family):
    """Towers that may be absent are there. A config does not tell whether Qwen3-Next has MTP."""
    sections = {
        key: {} for key in SETTINGS[family] if key.endswith(("vision_config", "audio_config"))
    }
    return sections | {"num_nextn_predict_layers": 0}


@pytest.mark.parametrize("size", ["small", pytest.param("default", marks=pytest.mark.long)])
@pytest.mark.parametrize("family", FAMILIES)
def test_config_alone_gives_the_model_that_transformers_builds(family, size, folder):
    settings = json.loads(
        json.dumps(SETTINGS[family] if size == "small" else default_settings(family))
    )
    settings |= {"num_nextn_predict_layers": 0, "transformers_version": "5.0.0"}
    settings.get("text_config", settings).pop("mtp_num_hidden_layers", None)
    with torch.device("meta"):
        model = build(family, settings)
    state = untied_state(model)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(published_config(family, settings)))

    planned = plan(folder, "--dtype", "fp32", "--device-map", "sequential", *max_memory({0: 2**42}))
    computed = [each for name, each in model.named_buffers() if name not in state]
    assert planned["ranks"][0]["bytes_placed"] == 4 * elements(state.values())
    assert planned["devices"][0]["bytes"] == sum(x.nbytes for x in [*state.values(), *computed])

    write_empty(folder, state)
    outcome = run("inspect", folder, "--json").succeeded()
    (folder / "model.safetensors").unlink()
    found = json.loads(outcome.stdout)
    assert WARNING not in outcome.stderr
    assert found["missing"] == found["skipped"] == []
    assert 2 in found["tp_sizes"]


@pytest.mark.long
@pytest.mark.parametrize("family", SETTINGS)
def test_device_map_is_accelerates(family, folder):
    from accelerate import infer_auto_device_map

    def stored(name):
        for in_memory, on_disk in ON_DISK.get(family, {}).items():
            name = name.replace(in_memory, on_disk)
        return name

    model = random_model(family)
    model.save_pretrained(folder)
    total = 4 * elements(model.parameters())
    for budget in (total * 3 // 5, total * 19 // 20):
        budgets = {0: budget, "cpu": 2 * total}
        classes = list(model._no_split_modules)
        expected = infer_auto_device_map(model, budgets, no_split_module_classes=classes)
        planned = plan(folder, "--device-map", "sequential", *max_memory(budgets))["device_map"]
        for name in untied_state(model):
            assert device_of(stored(name), planned) == device_of(name, expected), name


def test_plan_of_a_published_qwen3_5_mixture(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(published_config("qwen3_5_moe", QWEN3_5_35B)))
    # The published files' total, in which 30 layers' A_log and gated norm are fp32.
    total = 71_903_655_008 - 2 * 30 * (32 + 128)
    assert plan(config)["ranks"][0]["bytes_placed"] == total
    for options in ((), ("--expert-parallel",)):
        held = [rank["bytes_placed"] for rank in plan(config, "--tp", 8, *options)["ranks"]]
        # Only norms, routers, KV heads and the tower's embeddings are repeated.
        assert total / 8 < min(held) == max(held) < 1.01 * total / 8


@pytest.mark.long
@pytest.mark.parametrize("stacked_mtp", [False, True], ids=["Qwen3.5", "Qwen3.6"])
def test_qwen3_5_with_stacked_experts(stacked_mtp, folder):
    single = read_hf(write_published("qwen3_5_moe", folder))

    def stack(tensors):
        tensors = dict(tensors)
        for experts in {name.split(".0.up_proj")[0] for name in tensors if ".0.up_proj" in name}:
            if stacked_mtp or not experts.startswith("mtp."):
                gate, up, down = (
                    torch.stack(
                        [tensors.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(4)]
                    )
                    for part in ("gate", "up", "down")
                )
                tensors[f"{experts}.gate_up_proj"] = torch.cat([gate, up], 1)
                tensors[f"{experts}.down_proj"] = down
        return tensors

    config = json.loads((folder / "config.json").read_text())
    stacked = write_safetensors(folder.with_name("stacked"), stack(single), config)
    assert_ranks_hold(split_in_two(stacked), [stack(held) for held in split_in_two(folder)])
    assert_ranks_hold([in_layout(stacked, "hf")], [single])


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_text_under_the_multimodal_prefix(family, folder):
    model = random_model(family)
    model.save_pretrained(folder)
    for form, tensors in {"saved": read_hf(folder), "state": model.state_dict()}.items():
        nested = {re.sub(r"^model", "model.language_model", n): x for n, x in tensors.items()}
        source = write_safetensors(folder.with_name(form), nested, model.config.to_dict())
        split_in_two(source)
        assert_ranks_hold([in_layout(source, "hf")], [read_hf(folder)])


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_block_fp8_scales_follow_their_weights(family, folder):
    scheme = Fp8("block", 8)
    tensors = read_hf(write_published(family, folder))
    config = json.loads((folder / "config.json").read_text())
    weights = [n for n in tensors if re.search(r"(_proj|_qkvz?|_z)\.weight", n)]

    def plain(held):
        held = dict(held)
        for name in weights:
            parts = {"weight": held[name], "weight_scale_inv": held.pop(f"{name}_scale_inv")}
            held[name] = scheme.dequantize(parts)
        return held

    for name in weights:
        parts = scheme.draw(*tensors[name].shape)
        tensors |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
    quantized = write_safetensors(
        folder.with_name("fp8"), tensors, config | {"quantization_config": scheme.config()}
    )
    write_safetensors(folder, plain(tensors), config)
    assert_ranks_hold([plain(held) for held in split_in_two(quantized)], split_in_two(folder))


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama4", "llama4_text"])
def test_llama4_with_single_experts_as_in_its_fp8_release(family, folder):
    def unstack(tensors):
        single = {name: each for name, each in tensors.items() if ".experts." not in name}
        for name in tensors.keys() - single.keys():
            experts, fused = name.rsplit(".", 1)
            parts = fused.removesuffix("_proj").split("_")
            for number, expert in enumerate(tensors[name]):
                for part, weight in zip(parts, expert.T.chunk(len(parts)), strict=True):
                    single[f"{experts}.{number}.{part}_proj.weight"] = weight.contiguous()
        return single

    tensors = unstack(read_hf(write_published(family, folder)))
    config = published_config(family, SETTINGS[family])
    single = write_safetensors(folder.with_name("single"), tensors, config)
    assert_ranks_hold(split_in_two(single), [unstack(held) for held in split_in_two(folder)])


@pytest.mark.long
def test_gemma4_may_store_the_keys_that_its_shared_layers_do_not_use(folder):
    def with_unused(tensors):
        used = [name for name in tensors if re.search(r"language_model.*\.[kv]_(proj|norm)", name)]
        assert len(used) == 6
        return tensors | {
            name.replace(".0.", ".2.").replace(".1.", ".3."): -tensors[name] for name in used
        }

    tensors = with_unused(read_hf(write_published("gemma4", folder)))
    config = published_config("gemma4", SETTINGS["gemma4"])
    full = write_safetensors(folder.with_name("full"), tensors, config)
    assert_ranks_hold(split_in_two(full), [with_unused(held) for held in split_in_two(folder)])
