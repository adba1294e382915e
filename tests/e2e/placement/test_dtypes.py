"""Which dtype each tensor is held in."""

import json

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.loading import try_load
from support.models import Llama, random_tensors
from support.planning import plan
from support.reference import slices

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
MODEL = Llama(dtype=FP32)
ROUTER = {"router.bias": ["256"], "router.weight": ["4", "4"], "wo.weight": ["4", "4"]}


def cast(tensors, default, **by_component):
    """Each tensor in the dtype of its first component that has one."""

    def dtype_of(name):
        return next((by_component[c] for c in name.split(".") if c in by_component), default)

    return {name: tensor.to(dtype_of(name)) for name, tensor in tensors.items()}


def architecture(tmp_path, **keys):
    path = tmp_path / "architecture.json"
    path.write_text(json.dumps(keys))
    return "--model", path


def router_tensors():
    matrices = random_tensors({"router.weight": (4, 4), "wo.weight": (4, 4)}, FP32)
    return matrices | {"router.bias": torch.linspace(6.8, 7.1, 256)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--dtype", "fp16", "--keep-fp32", "o_proj"], {"default": FP16, "o_proj": FP32}),
        (["--dtype", "bf16", "--keep-fp32", "model.norm"], {"default": BF16, "norm": FP32}),
        (["--dtype", "bf16", "--dtype-of", "mlp=fp16"], {"default": BF16, "mlp": FP16}),
        (["--dtype-of", "lm_head=float64"], {"default": FP32, "lm_head": torch.float64}),
        (["--dtype", "bf16", "--promote-trainable", "layers.1"], {"default": BF16, "1": FP32}),
        (
            ["--dtype-of", "model=fp16", "--keep-fp32", "embed_tokens.weight"],
            {"default": FP16, "embed_tokens": FP32, "lm_head": FP32},
        ),
    ],
)
def test_the_planner_and_the_loader_follow_the_options(load, folder, options, expected):
    """The weights are stored in fp32, so a detour through 16 bits would show."""
    tensors = cast(MODEL.hf_tensors(), **expected)
    assert_ranks_hold(load(write_hf(folder, MODEL), *options).ranks, [tensors])
    assert plan(folder, *options)["ranks"][0]["bytes_placed"] == byte_count(tensors)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"dtype": "bfloat16", "torch_dtype": "float32"}, BF16),
        ({"dtype": None, "torch_dtype": "float32"}, FP32),
        ({}, FP16),
    ],
)
def test_auto_takes_the_configs_dtype_else_the_checkpoints(load, folder, config, expected):
    tensors = cast(random_tensors({"a.weight": (8,), "b.weight": (8,)}, FP32), FP32, a=FP16)
    write_safetensors(folder, tensors, config)
    assert_ranks_hold(load(folder).ranks, [cast(tensors, expected)])


def test_auto_finds_a_nested_dtype_and_leaves_fp8_and_its_scales_alone(load, folder):
    tensors = random_tensors({"a.weight": (8, 8), "a.weight_scale": (8, 1), "norm": (8,)}, FP32)
    tensors["a.weight"] = tensors["a.weight"].to(torch.float8_e4m3fn)
    write_safetensors(folder, tensors, {"text_config": {"dtype": "bfloat16"}})
    for options in [[], ["--dtype-of", "a=fp16"]]:
        assert_ranks_hold(
            load(folder, *options).ranks, [tensors | {"norm": tensors["norm"].to(BF16)}]
        )
    assert "text_config.dtype" in run("plan", folder).succeeded().stdout


@pytest.mark.parametrize(("dtype", "wo"), [(FP16, FP32), (BF16, BF16)])
def test_an_architecture_protects_in_fp16_and_strictly_in_bf16(load, tmp_path, folder, dtype, wo):
    tensors = router_tensors()
    model = architecture(
        tmp_path, modules=ROUTER, keep_fp32=["wo"], keep_fp32_strict=["router.bias"]
    )
    loaded = load(write_safetensors(folder, tensors), *model, "--dtype", dtype)
    assert_ranks_hold(loaded.ranks, [cast(tensors, dtype, wo=wo, bias=FP32)])


def test_a_quantised_checkpoint_is_protected_in_bf16_too(load, tmp_path, folder):
    tensors = router_tensors()
    write_safetensors(folder, tensors, {"quantization_config": {"quant_method": "fp8"}})
    loaded = load(
        folder, *architecture(tmp_path, modules=ROUTER, keep_fp32=["wo"]), "--dtype", BF16
    )
    assert_ranks_hold(loaded.ranks, [cast(tensors, BF16, wo=FP32)])


def test_a_module_can_stay_as_stored(load, tmp_path, folder):
    tensors = cast(router_tensors(), FP16)
    write_safetensors(folder, tensors, {"dtype": "bfloat16"})
    by_architecture = architecture(tmp_path, modules=ROUTER, keep_stored=["router"])
    for options in [["--keep-stored", "router"], by_architecture]:
        assert_ranks_hold(load(folder, *options).ranks, [cast(tensors, BF16, router=FP16)])


def test_a_saved_folder_keeps_the_dtypes_that_were_chosen(load, tmp_path, folder):
    model = architecture(tmp_path, modules=ROUTER, keep_fp32=["wo"])
    write_safetensors(folder, router_tensors())
    first = load(folder, *model, "--dtype", FP16, "--dtype-of", "wo=bf16")
    assert_ranks_hold(load(first.folder, *model).ranks, [cast(router_tensors(), FP16, wo=BF16)])


def test_names_match_whole_components(load, folder):
    names = ["mlp.wo.weight", "mlp.wo.bias", "word_embeddings.weight", "two.weight"]
    tensors = random_tensors(dict.fromkeys(names, (8,)), FP32)
    loaded = load(write_safetensors(folder, tensors), "--dtype", FP16, "--keep-fp32", "wo")
    assert_ranks_hold(loaded.ranks, [cast(tensors, FP16, wo=FP32)])


def test_either_name_of_a_tie_protects_it(load, folder):
    model = Llama(dtype=FP32, tied=True)
    loaded = load(write_hf(folder, model), "--dtype", FP16, "--keep-fp32", "lm_head")
    assert_ranks_hold(loaded.ranks, [cast(model.hf_tensors(), FP16, embed_tokens=FP32)])


def test_a_bad_name_is_refused(folder):
    write_hf(folder, MODEL)
    for command in ["plan", "load"]:
        outcome = run(command, folder, "--keep-fp32", "down_prj")
        outcome.failed(2, "--keep-fp32", "'down_prj'", "'down_proj'")


def test_an_architectures_bad_name_is_refused_in_any_dtype(tmp_path, folder):
    model = architecture(tmp_path, modules=ROUTER, keep_fp32=["routr"])
    try_load(write_safetensors(folder, router_tensors()), *model).failed(2, "keep_fp32", "'router'")


def test_an_overflow_in_one_slice_fails_every_rank_unless_protected(load, folder, device):
    name = "model.layers.1.mlp.down_proj.weight"
    tensors = MODEL.hf_tensors()
    tensors[name][3, -1] = 70000
    write_safetensors(folder, tensors, MODEL.hf_config())
    job = {"ranks": 2, "device": device}
    try_load(folder, "--dtype", FP16, **job).failed(
        1, name, "--keep-fp32", "bf16", "--allow-overflow"
    )
    protected = load(folder, "--dtype", FP16, "--keep-fp32", "down_proj", **job)
    assert_ranks_hold(protected.ranks, slices(cast(tensors, FP16, down_proj=FP32), MODEL, 2))
