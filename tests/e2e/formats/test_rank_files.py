"""safetensors files for each rank: vLLM's sharded_state, DeepSeek's, and partly sliced models."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support.bits import assert_ranks_hold
from support.command import run
from support.inspection import facts_of
from support.loading import try_load
from support.models import Llama, random_tensors
from support.reference import slices

FUSED = {"q_proj": ("qkv_proj", "k_proj", "v_proj"), "gate_proj": ("gate_up_proj", "up_proj")}


def write_files(folder, config, files):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name, tensors in files.items():
        dense = {key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
        save_file(dense, folder / f"{name}.safetensors")
    return folder


def vllm_state(model, rank, tp):
    whole = model.hf_tensors()
    state = slices(whole, model, tp)[rank]
    for name in list(state):
        module = name.split(".")[-2]
        if module in ("embed_tokens", "lm_head"):
            padded = torch.nn.functional.pad(whole[name], (0, 0, 0, -model.vocabulary % 64))
            state[name] = padded.chunk(tp)[rank]
        elif module in FUSED:
            fused, *others = FUSED[module]
            parts = [state.pop(name.replace(module, part)) for part in (module, *others)]
            state[name.replace(module, fused)] = torch.cat(parts)
    if model.tied:
        state["lm_head.weight"] = state.pop("model.embed_tokens.weight")
    return state | {"model.layers.0.self_attn.attn._k_scale": torch.tensor(1.0)}


def write_vllm(folder, model, tp, parts=2):
    files = {}
    for rank in range(tp):
        items = list(vllm_state(model, rank, tp).items())
        files |= {f"model-rank-{rank}-part-{n}": dict(items[n::parts]) for n in range(parts)}
    return write_files(folder, model.hf_config(), files)


@pytest.mark.parametrize(
    ("model", "tp", "parts"),
    [(Llama(), 2, 11), (Llama(kv_heads=2, tied=True), 4, 1), (Llama(), 1, 2)],
    ids=["many parts", "repeated kv heads and a tie", "one rank"],
)
def test_vllm_state_becomes_hugging_face_slices(load, folder, model, tp, parts):
    facts = facts_of(write_vllm(folder, model, tp, parts))
    assert (facts["format"], facts["layout"], facts["shards"]) == ("vllm", "vllm", tp)
    loaded = load(folder, "--layout", "hf", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 2))


@pytest.mark.parametrize(
    ("lost", "word"),
    [("rank-1-part-1", "rank-1-part-1"), ("rank-1-*", "rank-1-part-0"), ("rank-3-*", "missing")],
)
def test_vllm_state_with_files_missing(folder, lost, word):
    for path in write_vllm(folder, Llama(), 4).glob(f"model-{lost}.safetensors"):
        path.unlink()
    run("inspect", folder).failed(1, word)


@pytest.mark.parametrize(("module", "by_channel"), [("up_proj", False), ("down_proj", True)])
def test_shards_with_scales_of_their_own_are_refused(load, folder, module, by_channel):
    model, weight = Llama(layers=1), f"model.layers.0.mlp.{module}.weight"
    shards = slices(model.hf_tensors(), model, 2)
    scale = torch.rand(len(shards[0][weight]), 1) if by_channel else torch.rand(1)
    for shard in shards:
        shard[weight] = shard[weight].to(torch.float8_e4m3fn)
        shard[f"{weight}_scale"] = scale.clone()
    files = {f"model{rank}-mp2": shard for rank, shard in enumerate(shards)}
    assert_ranks_hold(load(write_files(folder, model.hf_config(), files), ranks=2).ranks, shards)

    shards[1][f"{weight}_scale"][-1] *= 2
    write_files(folder, model.hf_config(), files)
    try_load(folder, ranks=2).failed(1, "model1-mp2", f"{weight}_scale", "quantised alone")


DEEPSEEK = {
    "vocab_size": 32,
    "dim": 16,
    "moe_inter_dim": 8,
    "n_layers": 1,
    "n_dense_layers": 0,
    "n_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "q_lora_rank": 0,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 2,
    "v_head_dim": 4,
}


def deepseek_weights():
    """Each weight of DeepSeek's own model, and the axis that its converter cuts."""
    described = {"embed": ((32, 16), 0), "head": ((32, 16), 0), "norm": ((16,), None)}
    layer = {
        "attn.wq": ((24, 16), 0),
        "attn.wkv_a": ((8, 16), None),
        "attn.kv_norm": ((6,), None),
        "attn.wkv_b": ((32, 6), 0),
        "attn.wo": ((16, 16), 1),
        "attn_norm": ((16,), None),
        "ffn_norm": ((16,), None),
        "ffn.gate": ((8, 16), None),
    }
    for module in ["shared_experts", *(f"experts.{number}" for number in range(8))]:
        for name, shape, axis in [("w1", (8, 16), 0), ("w2", (16, 8), 1), ("w3", (8, 16), 0)]:
            layer[f"ffn.{module}.{name}"] = (shape, axis)
    described |= {f"layers.0.{name}": facts for name, facts in layer.items()}
    whole = random_tensors({f"{n}.weight": s for n, (s, _) in described.items()}, torch.bfloat16)
    whole["layers.0.ffn.gate.weight"] = whole["layers.0.ffn.gate.weight"].float()
    return whole, {f"{name}.weight": axis for name, (_, axis) in described.items()}


def deepseek_state(rank, tp, whole_experts=True):
    (whole, axes), state = deepseek_weights(), {}
    for name, tensor in whole.items():
        if whole_experts and ".experts." in name:
            if int(name.split(".")[4]) // (8 // tp) == rank:
                state[name] = tensor
        else:
            state[name] = tensor if axes[name] is None else tensor.chunk(tp, axes[name])[rank]
    return state


def write_deepseek(folder, tp):
    files = {f"model{rank}-mp{tp}": deepseek_state(rank, tp) for rank in range(tp)}
    return write_files(folder, DEEPSEEK, files)


def test_deepseeks_own_name_for_a_scale_is_guarded_too(folder, tmp_path):
    weight, scale = "layers.0.attn.wo.weight", "layers.0.attn.wo.scale"

    def write(*scales):
        files = {}
        for rank, value in enumerate(scales):
            state = files[f"model{rank}-mp2"] = deepseek_state(rank, 2)
            state |= {weight: state[weight].to(torch.float8_e4m3fn), scale: torch.tensor([value])}
        return write_files(folder, DEEPSEEK, files)

    try_load(write(1.0, 2.0)).failed(1, scale, "quantised alone")
    new = {weight: torch.ones(16, 16).to(torch.float8_e4m3fn)}
    overlay = write_files(tmp_path / "overlay", DEEPSEEK, {"model": new})
    try_load(write(1.0, 1.0), "--overlay", overlay).failed(2, scale, "would no longer fit")


@pytest.mark.parametrize("options", [[], ["--expert-parallel"]], ids=["split", "whole"])
def test_experts_over_four_files_load_on_two_ranks(load, folder, options):
    loaded = load(write_deepseek(folder, 4), *options, ranks=2)
    assert_ranks_hold(loaded.ranks, [deepseek_state(rank, 2, bool(options)) for rank in range(2)])


def test_count_in_the_name_must_match(folder):
    last = write_deepseek(folder, 4) / "model3-mp4.safetensors"
    extra = folder / "model4-mp4.safetensors"
    extra.write_bytes(last.read_bytes())
    run("inspect", folder).failed(1, extra.name, "remove")
    extra.unlink()
    last.unlink()
    run("inspect", folder).failed(1, last.name, "missing")


def test_two_sizes_in_a_folder_are_two_sets(folder):
    write_deepseek(write_deepseek(folder, 4), 2)
    run("inspect", folder).failed(2, "model0-mp2.safetensors", "model0-mp4.safetensors")
    assert facts_of(folder / "model1-mp2.safetensors")["shards"] == 2


def test_sliced_experts_beside_a_file_of_whole_tensors(load, folder):
    def only(state, experts):
        return {name: t for name, t in state.items() if (".experts." in name) == experts}

    files = {"pytorch_model-00000-TP-common": only(deepseek_state(0, 1), False)}
    for rank in range(4):
        files[f"pytorch_model-00001-TP-{rank:03}"] = only(deepseek_state(rank, 4, False), True)
    loaded = load(write_files(folder, DEEPSEEK, files), ranks=2)
    assert_ranks_hold(loaded.ranks, [deepseek_state(rank, 2, False) for rank in range(2)])

    (folder / "pytorch_model-00001-TP-003.safetensors").unlink()
    try_load(folder, ranks=2).failed(1, "experts.0", "missing")
