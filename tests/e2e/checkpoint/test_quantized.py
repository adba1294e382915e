"""Dequantising a slice must equal slicing the dequantised whole."""

import json

import pytest
import torch

from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_safetensors
from support.command import run
from support.loading import try_load
from support.models import Llama
from support.quantized import Awq, Fp8, Gptq, dequantized, quantized
from support.reference import slices

MODEL = Llama(heads=8, kv_heads=2, head_dim=32, ffn_multiple=128, layers=1)
SCHEMES = [
    *(Fp8(granularity) for granularity in ("tensor", "channel", "block")),
    *(Gptq(), Gptq(bits=3), Gptq(group=-1), Gptq(desc_act=True), Awq()),
]


def write_quantized(folder, model, scheme):
    tensors = quantized(model.hf_tensors(), scheme)
    write_safetensors(folder, tensors, model.hf_config() | {"quantization_config": scheme.config()})
    return tensors


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_split_with_scales_and_merged_back(folder, load, scheme):
    tensors = write_quantized(folder, MODEL, scheme)
    loaded = load(folder, ranks=4)
    assert "lacks" not in loaded.outcome.stderr
    expected = slices(dequantized(tensors, scheme), MODEL, 4)
    assert_ranks_hold([dequantized(held, scheme) for held in loaded.ranks], expected)
    assert_ranks_hold(load(loaded.folder).ranks, [tensors])


@pytest.mark.parametrize("scheme", [Fp8("block"), Gptq()], ids=str)
def test_no_option_casts_a_scale(folder, load, scheme):
    tensors = write_quantized(folder, MODEL, scheme)
    [held] = load(
        folder, "--dtype", "fp16", "--dtype-of", "mlp=bf16", "--keep-fp32", "q_proj"
    ).ranks
    for name, stored in tensors.items():
        assert_same_bits(held[name], stored if "_proj" in name else stored.half(), name)


@pytest.mark.parametrize("scheme", [Fp8("block", 128), Gptq(group=128)], ids=str)
def test_uneven_cuts_between_blocks(folder, load, scheme):
    model = Llama(heads=6, kv_heads=6, head_dim=64, ffn_multiple=384, layers=1)
    tensors = write_quantized(folder, model, scheme)
    ranks = [dequantized(held, scheme) for held in load(folder, "--uneven", ranks=2).ranks]
    whole = dequantized(tensors, scheme)
    for module, axis, first in [
        ("self_attn.k", 0, 256),
        ("self_attn.o", 1, 256),
        ("mlp.up", 0, 640),
        ("mlp.down", 1, 640),
    ]:
        name = f"model.layers.0.{module}_proj.weight"
        for held, part in zip(ranks, whole[name].tensor_split([first], axis), strict=True):
            assert_same_bits(held[name], part, name)


@pytest.mark.parametrize("scheme", [Fp8("channel"), Fp8("block"), Gptq(), Awq()], ids=str)
def test_fused_with_scales(folder, load, scheme):
    tensors = write_quantized(folder, MODEL, scheme)
    fused = load(folder, "--layout", "vllm", ranks=2)
    for held, wanted in zip(
        fused.ranks, slices(dequantized(tensors, scheme), MODEL, 2), strict=True
    ):
        parts = [wanted[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"]
        qkv = dequantized(held, scheme)["model.layers.0.self_attn.qkv_proj.weight"]
        assert_same_bits(qkv, torch.cat(parts), "qkv_proj")
    assert_ranks_hold(load(fused.folder, "--layout", "hf").ranks, [tensors])


@pytest.mark.parametrize("scheme", [Fp8("tensor"), Fp8("channel"), Fp8("block", 32)], ids=str)
def test_the_rotary_order_keeps_rows_with_their_scales(folder, load, scheme):
    whole = dequantized(write_quantized(folder, MODEL, scheme), scheme)[
        "model.layers.0.self_attn.q_proj.weight"
    ]
    [held] = load(folder, "--layout", "meta").ranks
    wq = scheme.dequantize(
        {name.split(".")[-1]: part for name, part in held.items() if ".wq." in name}
    )
    assert_same_bits(wq, whole.view(8, 2, 16, -1).transpose(1, 2).reshape(whole.shape), "wq")


def test_a_layout_that_would_need_requantising_is_refused(folder):
    write_quantized(folder, MODEL, Fp8("tensor"))
    try_load(folder, "--layout", "vllm").failed(2, "--layout", "layers.0", "cannot be merged")


def test_deepseek_latent_projections_are_fused_with_their_block_scales(folder, load):
    scheme, attention = Fp8("block"), "model.layers.0.self_attn"
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "hidden_size": 48}
    config |= {"first_k_dense_replace": 0, "kv_lora_rank": 16, "qk_rope_head_dim": 4}
    config |= {"quantization_config": scheme.config()}

    def write(q_rank):
        parts = {"q_a_proj": scheme.draw(q_rank, 48), "kv_a_proj_with_mqa": scheme.draw(20, 48)}
        tensors = {
            f"{attention}.{module}.{leaf}": tensor
            for module, leaves in parts.items()
            for leaf, tensor in leaves.items()
        }
        write_safetensors(folder, tensors, config | {"q_lora_rank": q_rank})
        return tensors, torch.cat([scheme.dequantize(leaves) for leaves in parts.values()])

    tensors, whole = write(q_rank=32)
    fused = load(folder, "--layout", "vllm")
    name = f"{attention}.fused_qkv_a_proj.weight"
    assert_ranks_hold([dequantized(fused.ranks[0], scheme)], [{name: whole}])
    assert_ranks_hold(load(fused.folder, "--layout", "hf").ranks, [tensors])

    write(q_rank=24)
    try_load(folder, "--layout", "vllm").failed(2, "inside a quantisation block")


def test_awq_for_another_kernel_loads_whole(folder, load):
    """GEMV packs the inputs, where GEMM packs the outputs."""
    tensors = {"model.layers.0.self_attn.k_proj.qweight": torch.ones(64, 32, dtype=torch.int32)}
    settings = Awq().config() | {"version": "gemv"}
    write_safetensors(folder, tensors, MODEL.hf_config() | {"quantization_config": settings})
    assert_ranks_hold(load(folder).ranks, [tensors])
    run("plan", folder, "--tp", 2).failed(2, "no rule", "qweight")


def test_an_unknown_scheme_loads_whole_and_is_named_above_tp_1(folder, load):
    """bitsandbytes keeps the weight's name, and AQLM does not."""
    tensors, attention = MODEL.hf_tensors(), "model.layers.0.self_attn"
    del tensors[f"{attention}.k_proj.weight"]
    tensors[f"{attention}.k_proj.codes"] = torch.ones(64, 32, 1, dtype=torch.int16)
    tensors[f"{attention}.q_proj.weight"] = torch.ones(256 * 128, 1, dtype=torch.uint8)
    tensors[f"{attention}.q_proj.weight.absmax"] = torch.rand(1024)
    settings = {"quantization_config": {"quant_method": "novel"}}
    loaded = load(write_safetensors(folder, tensors, MODEL.hf_config() | settings))
    assert_ranks_hold(loaded.ranks, [tensors])
    assert "lacks" not in loaded.outcome.stderr
    run("plan", folder, "--tp", 2).failed(2, "quantised as 'novel'")


@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        (Fp8("block"), "weight_scale_inv"),
        (Fp8("channel"), "weight_scale"),
        (Gptq(), "qzeros"),
        (Awq(), "scales"),
    ],
    ids=str,
)
def test_a_module_without_its_scale_is_refused(folder, scheme, leaf):
    tensors = quantized(MODEL.hf_tensors(), scheme)
    del tensors[f"model.layers.0.mlp.up_proj.{leaf}"]
    write_safetensors(folder, tensors, MODEL.hf_config() | {"quantization_config": scheme.config()})
    try_load(folder).failed(1, "model.layers.0.mlp.up_proj", "lacks its")
    try_load(folder, "--model", "none").succeeded()


@pytest.mark.parametrize("in_config", [None, {"quant_method": "gptq", "bits": 4, "group_size": 16}])
def test_gptqs_own_file_counts_and_travels(folder, load, in_config):
    scheme = Gptq(desc_act=True)
    tensors = quantized(MODEL.hf_tensors(), scheme)
    write_safetensors(folder, tensors, MODEL.hf_config() | {"quantization_config": in_config})
    settings = {"bits": 4, "group_size": 16, "desc_act": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    loaded = load(load(folder, ranks=2).folder, ranks=4)
    expected = slices(dequantized(tensors, scheme), MODEL, 4)
    assert_ranks_hold([dequantized(held, scheme) for held in loaded.ranks], expected)


def test_the_first_of_gptqs_overrides_that_matches_counts(folder, load):
    dynamic = {
        r".*\.down_proj": {"desc_act": True},
        r"-:.*\.o_proj": {},
        r"+:model\.layers\.\d+\.mlp": {"bits": 8, "group_size": 32},
        r"+:(.*)*!": {"bits": 2},
    }
    schemes = dict.fromkeys("qkv", Gptq()) | {"down": Gptq(desc_act=True)}
    schemes |= dict.fromkeys(["gate", "up"], Gptq(bits=8, group=32))

    def each_module(convert, tensors):
        result = dict(tensors)
        for kind, scheme in schemes.items():
            own = {name: result.pop(name) for name in tensors if f".{kind}_proj." in name}
            result |= convert(own, scheme)
        return result

    tensors = each_module(quantized, MODEL.hf_tensors())
    settings = {"quantization_config": Gptq().config() | {"dynamic": dynamic}}
    loaded = load(write_safetensors(folder, tensors, MODEL.hf_config() | settings), ranks=2)
    expected = slices(each_module(dequantized, tensors), MODEL, 2)
    assert_ranks_hold([each_module(dequantized, held) for held in loaded.ranks], expected)


def test_every_rank_holds_the_scales_of_the_cache(folder, load):
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.rand(1) for x in "kv"}
    tensors = quantized(MODEL.hf_tensors(), Fp8("tensor")) | scales
    write_safetensors(folder, tensors, MODEL.hf_config() | {"quantization_config": {}})
    held = [{name: rank[name] for name in scales} for rank in load(folder, ranks=2).ranks]
    assert_ranks_hold(held, [scales] * 2)


def test_mxfp4_experts(folder, load):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = {
        "model_type": "gpt_oss",
        "num_hidden_layers": 1,
        "num_local_experts": 4,
        "hidden_size": 64,
        "intermediate_size": 96,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    torch.manual_seed(0)
    gate_up, down = (f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
    tensors = {}
    for name, shape in [(gate_up, (4, 192, 2)), (down, (4, 64, 3))]:
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 130, shape, dtype=torch.uint8)
    write_safetensors(folder, tensors, config)

    def plain(held, name):
        return convert_moe_packed_tensors(held[f"{name}_blocks"], held[f"{name}_scales"])

    try_load(folder, ranks=2).failed(2, "quantisation block", "Sizes that work: 1, 3")
    for options, ranks, cuts in [
        ([], 3, {gate_up: (3, 2), down: (3, 1)}),
        (["--uneven"], 2, {gate_up: ([128], 2), down: ([64], 1)}),
        (["--expert-parallel"], 2, {gate_up: (2, 0), down: (2, 0)}),
    ]:
        loaded = load(folder, *options, ranks=ranks)
        for name, cut in cuts.items():
            for held, part in zip(
                loaded.ranks, plain(tensors, name).tensor_split(*cut), strict=True
            ):
                assert_same_bits(plain(held, name), part, name)
