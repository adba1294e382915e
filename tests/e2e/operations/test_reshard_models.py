"""Every architecture, and quantised and Megatron checkpoints, survive a reshard."""

import re

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import WARNING, run
from support.digests import digests_of
from support.families import FAMILIES, saved_model
from support.megatron import llama_args, write_megatron
from support.models import Llama
from support.quantized import Awq, Fp8, Gptq, quantized
from support.resharding import manifest_of, read_hf, reshard, verify


def assert_round_trip(source, tensors, tmp_path, *options):
    saved = reshard(source, tmp_path / "saved", *options)
    assert sorted(manifest_of(saved)["digests"].values()) == sorted(digests_of(tensors).values())
    assert verify(saved, "--strict")["digests_checked"] == len(tensors)
    assert verify(source, saved)["ok"]
    run("load", saved, "--device", "cpu", "--verify").succeeded()
    assert_ranks_hold([read_hf(reshard(saved, tmp_path / "back", "--to", "hf"))], [tensors])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(pytest.param(family, (), id=family) for family in FAMILIES),
        pytest.param("mixtral", ("--expert-parallel",), id="whole experts"),
        pytest.param("mixtral", ("--layout", "vllm"), id="stacked experts"),
        pytest.param("gpt_oss", ("--expert-parallel",), id="whole stacked experts"),
        pytest.param("deepseek_v3", ("--pp", 2, "--layout", "vllm"), id="stages"),
    ],
)
def test_family(tmp_path_factory, tmp_path, family, options):
    model = saved_model(family, tmp_path_factory.getbasetemp())
    # The Hugging Face layout has the names of published checkpoints, which transformers shortens.
    tower = r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model."
    tensors = {re.sub(*tower, name): tensor for name, tensor in model.tensors.items()}
    assert_round_trip(model.folder, tensors, tmp_path, "--tp", 2, *options)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [(Fp8("block"), "vllm"), (Fp8("tensor"), "hf"), (Gptq(), "hf"), (Awq(), "vllm")],
    ids=str,
)
def test_quantized(folder, tmp_path, scheme, layout):
    model = Llama(heads=8, kv_heads=2, head_dim=32, ffn_multiple=128, layers=1)
    tensors = quantized(model.hf_tensors(), scheme)
    write_safetensors(folder, tensors, model.hf_config() | {"quantization_config": scheme.config()})
    assert_round_trip(folder, tensors, tmp_path, "--tp", 4, "--layout", layout)
    if scheme != Fp8("tensor"):
        fused = ("--device", "cpu", "--verify", "--layout", "vllm")
        assert WARNING not in run("load", tmp_path / "saved", *fused).succeeded().stderr


def test_megatron(folder, tmp_path):
    model = Llama(heads=8, kv_heads=4)
    write_megatron(folder, model.hf_tensors(), llama_args(model, 2, 1))
    assert verify(folder, "--strict")["ok"]
    assert_round_trip(folder, model.hf_tensors(), tmp_path, "--tp", 4)


def test_overlay_is_saved_under_digests_of_its_own(folder, tmp_path):
    tensors = Llama().hf_tensors()
    saved = reshard(write_hf(folder, Llama()), tmp_path / "base", "--tp", 2)
    changed = {"model.norm.weight": tensors["model.norm.weight"] * 2}
    overlay = write_safetensors(tmp_path / "overlay", changed)
    out = reshard(saved, tmp_path / "out", "--overlay", overlay)
    assert manifest_of(out)["digests"] == digests_of(tensors | changed)
