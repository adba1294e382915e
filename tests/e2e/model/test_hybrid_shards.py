"""Which elements a rank holds of the hybrid and multimodal families, by outside references."""

import re

import pytest
import torch

from support.hybrid_families import SETTINGS, build, random_model, write_published
from support.resharding import reshard
from support.saved import read_ranks
from support.shards import assert_held_alike, our_holdings, tag, vllm_holdings

pytestmark = pytest.mark.long

# vLLM has dropped these families. The settings make a model of one rank's sizes at tp 2.
_HALF = {
    "vocab_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "mamba_expand": 1,
}
HALVES = {"jamba": _HALF, "bamba": _HALF | {"mamba_n_heads": 4, "mamba_n_groups": 1}}


def assert_held_as_in_vllm(family, folder, tp, whole_experts=False):
    tag(write_published(family, folder))
    with_mtp = family == "qwen3_next" or None  # Its config does not count the layers.
    ours = our_holdings(folder, tp, *["--expert-parallel"] * whole_experts)
    theirs = vllm_holdings(
        folder, tp, with_mtp, enable_prefix_caching=False, enable_expert_parallel=whole_experts
    )
    # vLLM cuts these through Q, K and V, and gathers the result to deal it by heads at run time.
    but = [name for name in theirs[0] if family == "qwen2_vl" and ".attn.qkv." in name]
    assert assert_held_alike(ours, theirs, but) == set()


@pytest.mark.parametrize("family", [family for family in SETTINGS if family not in HALVES])
def test_two_ranks_hold_what_vllm_holds(family, folder):
    assert_held_as_in_vllm(family, folder, 2)


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_kv_heads_and_mamba_groups_are_repeated_as_in_vllm(family, folder):
    assert_held_as_in_vllm(family, folder, 4)


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", "qwen3_vl_moe", "nemotron_h", "granitemoehybrid", "gemma4_text"]
)
def test_whole_experts_are_dealt_as_in_vllm(family, folder):
    assert_held_as_in_vllm(family, folder, 2, whole_experts=True)


def reduced_outputs(model, inputs, all_reduced=None):
    """Where ranks would all-reduce. With `all_reduced`, the pass goes on from those outputs."""
    outputs = {}

    def record(name, output):
        outputs[name] = output.clone()
        return all_reduced[name].clone() if all_reduced else None

    for name, module in model.named_modules():
        if re.search(r"\.(x_proj|out_proj|o_proj|feed_forward)$", name):
            module.register_forward_hook(lambda _, __, output, name=name: record(name, output))
    with torch.no_grad():
        model(inputs_embeds=inputs, use_cache=False)
    return outputs


@pytest.mark.parametrize("family", HALVES)
def test_ranks_outputs_add_up_to_the_models(family, folder):
    model = random_model(family)
    model.save_pretrained(folder)
    layout = "hf5_module" if family == "jamba" else "hf"
    split = reshard(folder, folder.with_name("split"), "--tp", 2, "--layout", layout)
    inputs = torch.randn(1, 12, model.config.hidden_size)
    whole = reduced_outputs(model, inputs)
    assert "model.layers.0.mamba.out_proj" in whole
    parts = []
    for held in read_ranks(split):
        half = build(family, SETTINGS[family] | HALVES[family])
        half.load_state_dict(held)
        parts.append(reduced_outputs(half, inputs, whole))
    for name, expected in whole.items():
        tolerance = 1e-5 * expected.abs().max().item()
        summed = sum(part[name] for part in parts)
        torch.testing.assert_close(summed, expected, rtol=0, atol=tolerance, msg=name)
