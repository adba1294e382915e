"""Checkpoints from the quantisers' own packages, whose slices those then dequantise."""

import json
import sys
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from support.bits import assert_ranks_hold
from support.command import run
from support.models import Llama
from support.reference import slices

MODEL = Llama(heads=4, kv_heads=2, head_dim=128, ffn_multiple=256, layers=1)
TP = 2


def tiny_llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**MODEL.hf_config())).to(torch.bfloat16)


def by_module(tensors):
    modules = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        modules[module][leaf] = tensor
    return modules


def assert_slices_dequantize(folder, load, dequantize):
    """`dequantize` takes a module's name, and its tensors by their leaves."""

    def plain(tensors):
        return {
            f"{module}.weight": dequantize(module, parts) if len(parts) > 1 else parts["weight"]
            for module, parts in by_module(tensors).items()
            if not module.endswith("self_attn")
        }

    stored = load_file(folder / "model.safetensors")
    loaded = load(folder, ranks=TP)
    assert "lacks" not in loaded.outcome.stderr
    assert_ranks_hold(list(map(plain, loaded.ranks)), slices(plain(stored), MODEL, TP))
    assert_ranks_hold(load(loaded.folder).ranks, [stored])


def integers(bits, **settings):
    return {"weights": {"num_bits": bits, "type": "int"} | settings}


GROUPS = {
    **{name: {name: ["Linear"]} for name in ["W4A16", "W8A8", "NVFP4", "MXFP4", "FP8_BLOCK"]},
    "asymmetric": {"a": integers(4, group_size=32, symmetric=False) | {"targets": ["Linear"]}},
    "mixed": {
        "a": integers(8, strategy="channel") | {"targets": ["Linear"]},
        "b": integers(3, group_size=64) | {"targets": [r"re:.*mlp\.(?!down)"]},
        "FP8_BLOCK": ["model.layers.0.mlp.up_proj"],
    },
}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_compressed_tensors(folder, load, groups):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny_llama()
    ignore = ["lm_head", "re:.*k_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for name, tensor in model.state_dict().items():
        if name.endswith("scale"):
            tensor.copy_(2.0 ** torch.randint(-9, -4, tensor.shape))
        elif name.endswith("zero_point") and "a" in groups and len(groups) == 1:
            tensor.copy_(torch.randint(-3, 4, tensor.shape))
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    save_file(
        {n: t.contiguous() for n, t in model.state_dict().items()}, folder / "model.safetensors"
    )

    def dequantize(module, parts):
        scheme = model.get_submodule(module).quantization_scheme
        if "weight_shape" in parts:  # It stays that of the whole weight.
            rows, words = parts["weight_packed"].shape
            parts["weight_shape"] = torch.tensor([rows, words * 32 // scheme.weights.num_bits])
        maker = compressors.BaseCompressor.get_value_from_registry(scheme.format)
        return maker.decompress(parts, scheme)["weight"]

    assert_slices_dequantize(folder, load, dequantize)


@pytest.fixture
def modelopt(monkeypatch):
    # It decorates a function with this, which the newest torch lacks.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    pytest.importorskip("modelopt.torch.quantization")
    pytest.importorskip("modelopt.torch.export")
    return sys.modules["modelopt.torch"]


@pytest.mark.long
@pytest.mark.parametrize("described_in", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_model_opt(folder, load, modelopt, recipe, described_in):
    quantization = modelopt.quantization
    model = tiny_llama()
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.arange(9)[None]))
    modelopt.export.export_hf_checkpoint(model, export_dir=folder)
    if described_in == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        (folder / "config.json").write_text(json.dumps(MODEL.hf_config() | {"dtype": "bfloat16"}))

    def dequantize(module, parts):
        weight, scale = parts["weight"], parts["weight_scale"]
        if "weight_scale_2" not in parts:
            return weight.float() * scale
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        return quantization.qtensor.NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )

    assert_slices_dequantize(folder, load, dequantize)


def test_plan_from_the_config_counts_what_transformers_fp8_modules_hold(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    exempt = ["lm_head", "model.layers.0.self_attn.o_proj"]
    settings = FineGrainedFP8Config(weight_block_size=(64, 128), modules_to_not_convert=exempt)
    model = replace_with_fp8_linear(tiny_llama(), exempt, settings, pre_quantized=True)
    config = MODEL.hf_config() | {"dtype": "bfloat16", "quantization_config": settings.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [rank] = json.loads(run("plan", tmp_path, "--json").succeeded().stdout)["ranks"]
    assert rank["bytes_placed"] == sum(each.nbytes for each in model.state_dict().values())
