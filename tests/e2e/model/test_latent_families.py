"""DeepSeek's relatives, Mistral 3, Falcon and Whisper, against transformers and vLLM."""

import json
import math

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.inspection import facts_of
from support.latent_families import (
    CASES,
    build,
    config_of,
    published_tensors,
    saved_tensors,
    write_published,
)
from support.planning import plan
from support.resharding import read_hf, reshard
from support.saved import read_ranks
from support.shards import assert_held_alike, our_holdings, tag, vllm_holdings

QUICK = ("deepseek_v32", "falcon")
EVERY_CASE = [pytest.param(case, marks=() if case in QUICK else pytest.mark.long) for case in CASES]
WITHOUT_MTP = {"num_nextn_predict_layers": 0}

# vLLM runs Mistral 4 as transformers' model, whose plan does not split attention.
LATENT_HEADS = ("q_b_proj.weight", "kv_b_proj.weight", "self_attn.o_proj.weight")
WHOLE_IN_VLLM = {
    "mistral4": LATENT_HEADS,
    "mistral3-mistral4": LATENT_HEADS,
    "whisper": ("embed_tokens.weight",),
}


def planned_bytes(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return plan(folder)["ranks"][0]["bytes_read"]


def untied_state(model):
    state = model.state_dict()
    return {name: each for name, each in state.items() if name not in model.all_tied_weights_keys}


def fp32_bytes(tensors):
    return 4 * sum(tensor.numel() for tensor in tensors.values())


def assert_complete(folder, names):
    found = facts_of(folder)
    assert found["missing"] == found["skipped"] == []
    assert sorted(tensor["name"] for tensor in found["tensors"]) == sorted(names)
    assert 2 in found["tp_sizes"]


def vllm_holdings_of(case, folder):
    if case == "kimi_k2":  # Its config's class is remote code, and a copy of DeepSeek-V3's.
        (folder / "config.json").write_text(json.dumps(config_of(case, model_type="deepseek_v3")))
    # That draft model is for GPUs only.
    return vllm_holdings(folder, with_mtp=False if case == "deepseek_v4" else None)


@pytest.mark.parametrize("case", EVERY_CASE)
def test_published_form_splits_merges_and_plans(case, folder, tmp_path):
    tensors = read_hf(tag(write_published(folder, case)))
    assert_complete(folder, tensors)
    our_holdings(folder)
    if "experts" in "".join(tensors):
        our_holdings(folder, 2, "--expert-parallel")
    assert_ranks_hold([read_hf(reshard(folder, tmp_path / "hf", "--to", "hf"))], [tensors])
    our_holdings(folder, 2, "--pp", 2)
    if case != "glm4_moe-4.6":  # Its config does not show that it lacks GLM-4.5's two copies.
        assert planned_bytes(tmp_path / "alone", config_of(case)) == fp32_bytes(tensors)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_ranks_hold_what_vllms_do(case, folder):
    ours = our_holdings(tag(write_published(folder, case)))
    theirs = vllm_holdings_of(case, folder)
    whole = [name for name in ours[0] if name.endswith(WHOLE_IN_VLLM.get(case, ()))]
    assert all(held[name].all() for held in theirs for name in whole)
    unheld = assert_held_alike(ours, theirs, but=whole)
    assert unheld == {name for name in ours[0] if name.startswith("mtp.")}


@pytest.mark.long
def test_mistral4s_attention_is_split_as_vllm_splits_deepseeks(folder, tmp_path):
    ours = our_holdings(tag(write_published(folder, "mistral4")))
    theirs = vllm_holdings(tag(write_published(tmp_path / "deepseek", "deepseek_v2")))
    attention = [{name: held[name] for name in held if "self_attn" in name} for held in ours]
    assert assert_held_alike(attention, theirs) == set()


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "tensor", "wrong"),
    [
        ("falcon", "transformer.h.{layers}.self_attention.dense.weight", ["query", "hidden"]),
        (
            "falcon",
            "transformer.h.{layers}.self_attention.query_key_value.weight",
            [["lone_kv", "multi_query"], "hidden"],
        ),
    ],
    ids=["axis", "fused order"],
)
def test_vllm_shows_a_wrong_split(case, tensor, wrong, folder, tmp_path):
    file = tmp_path / "wrong.json"
    file.write_text(json.dumps({"extends": case, "modules": {tensor: wrong}}))
    ours = our_holdings(tag(write_published(folder, case)), 2, "--model", file)
    with pytest.raises(AssertionError, match=tensor.format(layers=1)):
        assert_held_alike(ours, vllm_holdings(folder))


@pytest.mark.long
def test_deepseek_v4s_prediction_layer_is_split_like_the_others(folder):
    """vLLM builds it from the same class, and holds the tensors around that whole."""
    for held in our_holdings(tag(write_published(folder, "deepseek_v4"))):
        for name in [name for name in held if name.startswith("mtp.0.")]:
            like = held.get(name.replace("mtp.0.", "layers.2."), torch.ones_like(held[name]))
            assert torch.equal(held[name], like), name


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_what_transformers_saves_and_holds_is_one_model(case, folder, tmp_path):
    model = build(config_of(case))
    model.save_pretrained(folder)
    assert_complete(folder, read_hf(folder))
    state = write_safetensors(tmp_path / "state", untied_state(model), config_of(case))
    options = ("--tp", 2, "--layout", "hf")
    assert_ranks_hold(
        read_ranks(reshard(state, tmp_path / "from-state", *options)),
        read_ranks(reshard(folder, tmp_path / "from-saved", *options)),
    )


def write_hollow(folder, shapes, config):
    """A file with a hole for its data. `shapes` has a (dtype, bytes an element, shape) by name."""
    header, end = {}, 0
    for name, (dtype, width, shape) in shapes.items():
        span = [end, end := end + width * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in CASES if "-" not in case])
def test_absent_keys_default_as_in_transformers(case, folder, tmp_path):
    config = {"model_type": case, "architectures": [CASES[case].architecture]}
    if case == "mistral3":
        config |= {"text_config": {"model_type": "mistral"}, "vision_config": {"patch_size": 16}}
    with torch.device("meta"):
        state = untied_state(build(config))
    shapes = {name: ("F8_E4M3", 1, tensor.shape) for name, tensor in state.items()}
    found = facts_of(write_hollow(folder, shapes, config))
    assert found["missing"] == found["skipped"] == []
    plan(folder, "--tp", 2, "--uneven")  # It refuses a tensor that has no rule.
    assert planned_bytes(tmp_path / "alone", config | WITHOUT_MTP) == fp32_bytes(state)


@pytest.mark.long
@pytest.mark.parametrize(
    "architecture", ["WhisperModel", "WhisperForCausalLM", "WhisperForAudioClassification"]
)
def test_whispers_other_heads(architecture, folder):
    config = config_of("whisper", architectures=[architecture], use_weighted_layer_sum=True)
    tensors = saved_tensors(config)
    assert_complete(write_safetensors(folder, tensors, config), tensors)


def random_bytes(shape, dtype):
    return torch.randint(1, 120, shape, dtype=torch.uint8).view(dtype)


def expanded(scale, weight):
    """A scale for each stored element."""
    for axis in range(weight.ndim):
        scale = scale.repeat_interleave(weight.shape[axis] // scale.shape[axis], axis)
    return scale


def assert_scales_stay_with_weights(folder, tmp_path, scale_of):
    """Values times scales, split as a plain checkpoint, must be the ranks' values times scales."""

    def multiplied(tensors):
        plain = {name: each for name, each in tensors.items() if name not in scale_of.values()}
        for name, scale in scale_of.items():
            weight = plain[name]
            if weight.dtype == torch.int8:
                weight = torch.stack([weight & 15, weight >> 4], -1).flatten(-2)
            plain[name] = weight.float() * expanded(tensors[scale].float(), weight)
        return plain

    tensors = read_hf(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    plain = write_safetensors(tmp_path / "plain", multiplied(tensors), config)
    split = reshard(folder, tmp_path / "split", "--tp", 2)
    assert_ranks_hold(
        [multiplied(held) for held in read_ranks(split)],
        read_ranks(reshard(plain, tmp_path / "plain-split", "--tp", 2)),
    )
    assert_ranks_hold([read_hf(reshard(split, tmp_path / "merged", "--to", "hf"))], [tensors])


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["deepseek_v32", "deepseek_v4", "kimi_k2", "glm4_moe", "glm_moe_dsa", "minimax_m2"]
)
def test_block_fp8_is_split_with_its_scales(case, folder, tmp_path):
    """DeepSeek-V4 has its own name for a scale, and experts in FP4."""
    wide = ("embed", "head", "gate.", "eh_proj", "weights_proj", "compressor")
    tensors, scale_of = published_tensors(case), {}
    for name, weight in list(tensors.items()):
        if weight.ndim != 2 or not name.endswith(".weight") or any(map(name.count, wide)):
            continue
        rows, columns = weight.shape
        if case != "deepseek_v4":
            scale_of[name], scale = f"{name}_scale_inv", torch.rand(rows // 8, columns // 8)
        else:
            blocks = (rows, columns // 32) if ".experts." in name else (rows // 8, columns // 8)
            scale_of[name] = name.replace(".weight", ".scale")
            scale = random_bytes(blocks, torch.float8_e8m0fnu)
        tensors[scale_of[name]] = scale
        tensors[name] = random_bytes(weight.shape, torch.float8_e4m3fn)
        if case == "deepseek_v4" and ".experts." in name:
            tensors[name] = random_bytes((rows, columns // 2), torch.int8)
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    write_safetensors(folder, tensors, config_of(case, quantization_config=settings))
    assert_scales_stay_with_weights(folder, tmp_path, scale_of)


@pytest.mark.long
def test_mistral4s_stacked_experts_have_a_scale_each(folder, tmp_path):
    tensors, scale_of = published_tensors("mistral4"), {}
    for name in [name for name in tensors if ".experts." in name]:
        scale_of[name] = f"{name}_scale_inv"
        tensors[name] = random_bytes(tensors[name].shape, torch.float8_e4m3fn)
        tensors[scale_of[name]] = torch.rand(4, 1, 1).bfloat16()
        tensors[f"{name}_activation_scale"] = torch.rand(4).bfloat16()
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    write_safetensors(folder, tensors, config_of("mistral4", quantization_config=settings))
    assert_scales_stay_with_weights(folder, tmp_path, scale_of)


BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def test_plan_counts_the_bytes_of_published_deepseek_v3(folder):
    """The config's class has the published sizes. The counts are those of the model's Hub page."""
    config = {"model_type": "deepseek_v3", "torch_dtype": "bfloat16", "num_nextn_predict_layers": 1}
    published = 680_571_043_840 + 2 * 3_918_786_560 + 4 * 41_555_600
    router_biases = 59 * 256  # They are stored in fp32, which no config says.
    planned = planned_bytes(folder, config | {"quantization_config": BLOCK_FP8})
    assert planned + 2 * router_biases == published


def test_plan_counts_deepseek_v4s_fp4_experts(folder):
    """DeepSeek-V4-Flash has 148.65 GiB of tensors. A few small ones are wider than its dtype."""
    config = {"model_type": "deepseek_v4", "torch_dtype": "bfloat16", "num_hash_layers": 3}
    config |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "quantization_config": BLOCK_FP8}
    assert planned_bytes(folder, config) / 2**30 == pytest.approx(148.65, abs=0.1)


@pytest.mark.parametrize("case", ["deepseek_v32", "mistral4"])
def test_plan_of_an_fp8_dtype_counts_weights_and_scales(case, folder):
    config = config_of(case, torch_dtype="float8_e4m3fn")
    del config["dtype"]
    wide = ("embed_tokens", "head.", "gate.", "eh_proj", "weights_proj")
    expected = 0
    for name, tensor in published_tensors(case).items():
        is_wide = tensor.ndim < 2 or any(map(name.count, wide))
        scale = 4 if tensor.ndim == 2 else 0  # Those of a stack of experts are not counted.
        expected += 2 * tensor.numel() if is_wide else tensor.numel() + scale
    assert planned_bytes(folder, config) == expected
