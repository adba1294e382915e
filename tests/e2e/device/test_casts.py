"""A cast gives the bits of torch.Tensor.to, and only wide floating tensors are cast."""

import pytest
import torch

from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_meta, write_safetensors
from support.command import run
from support.models import Llama
from support.reference import slices
from support.saved import read_ranks

OPTIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def hard_values():
    """Every 16-bit pattern; for wider types, random bits, every rounding tie and its neighbours."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = {"fp16": patterns.view(torch.float16), "bf16": patterns.view(torch.bfloat16)}
    ties = torch.cat([(v[:-1].double() + v[1:].double()) / 2 for v in values.values()])
    generator = torch.Generator().manual_seed(0)
    for name, dtype in [("fp32", torch.float32), ("fp64", torch.float64)]:
        noise = torch.randint(256, (8 * 50_001,), dtype=torch.uint8, generator=generator)
        normal = torch.randn(50_001, dtype=dtype, generator=generator)
        exact = ties.to(dtype)
        neighbours = [exact.nextafter(2 * exact), exact.nextafter(0 * exact)]
        values[name] = torch.cat([noise.view(dtype), normal, exact, *neighbours])
    return values


@pytest.mark.parametrize("target", [*OPTIONS, torch.float64], ids=str)
def test_casts_match_torch(load, folder, device, target):
    tensors = {
        name: values[~(values.isfinite() & values.to(target).isinf())]
        for name, values in hard_values().items()
    }
    # --dtype has no fp64: only a config can ask for it.
    write_safetensors(folder, tensors, {"dtype": "float64"})
    [held] = load(folder, "--dtype", OPTIONS.get(target, "auto"), device=device).ranks
    for name, values in tensors.items():
        # torch's own vector and scalar casts disagree on a NaN's payload.
        is_nan = values.isnan()
        assert torch.equal(held[name].isnan(), is_nan), name
        assert_same_bits(held[name][~is_nan], values.to(target)[~is_nan], name)


@pytest.mark.parametrize(("version", "cast"), [("2.15.1+cu130", 1), ("2.16.0a0", 1 + 2**-10)])
def test_the_command_rounds_fp64_as_the_torch_it_is_told_of(
    folder, tmp_path, device, version, cast
):
    write_safetensors(folder, {"tie": torch.tensor([1 + 2**-11 + 2**-30], dtype=torch.float64)})
    variables = device.environment | {"TPLOAD_TORCH_VERSION": version}
    options = ("--dtype", "fp16", "--device", device.option, "--save", tmp_path / "saved")
    run("load", folder, *options, rank_environment=lambda rank: variables).succeeded()
    assert read_ranks(tmp_path / "saved")[0]["tie"].tolist() == [cast]


def test_a_torch_version_that_is_none_is_refused(folder):
    outcome = run("load", folder, rank_environment=lambda rank: {"TPLOAD_TORCH_VERSION": "new"})
    outcome.failed(2, "TPLOAD_TORCH_VERSION", "new")


@pytest.mark.parametrize(
    ("stored", "target"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_cast_while_resharding(load, folder, device, stored, target):
    model = Llama(dtype=stored)
    write_meta(folder, model, 3, embedding_axis=1)
    options = ("--dtype", OPTIONS[target], "--exchange", "always")
    loaded = load(folder, *options, ranks=2, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, 2, dtype=target))


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_auto_takes_the_configs_dtype(load, folder, key):
    model = Llama(dtype=torch.float32)
    config = model.hf_config()
    del config["torch_dtype"]
    write_safetensors(folder, model.hf_tensors(), config | {key: "float16"})
    assert_ranks_hold(load(folder).ranks, slices(model.hf_tensors(), model, 1, dtype=torch.float16))


def test_auto_otherwise_takes_the_first_floating_dtype(load, tmp_path):
    values = torch.linspace(-3, 3, 37)
    tensors = {"a": torch.arange(5), "b": values.half(), "c": values}
    torch.save(tensors, tmp_path / "weights.pth")
    assert_ranks_hold(load(tmp_path / "weights.pth").ranks, [tensors | {"c": values.half()}])


@pytest.mark.parametrize("file", ["model.safetensors", "weights.pth"])
def test_integers_booleans_and_fp8_are_never_cast(load, folder, device, file):
    every_byte = torch.arange(256).to(torch.uint8)
    names = ["uint8", "int8", "int16", "uint16", "int32", "int64", "float8_e4m3fn", "float8_e5m2"]
    tensors = {name: every_byte.clone().view(getattr(torch, name)) for name in names}
    tensors |= {"bool": every_byte % 3 == 0, "weight": torch.linspace(-3, 3, 37)}
    if file.endswith(".pth"):
        folder.mkdir()
        torch.save(tensors, folder / file)
    else:
        write_safetensors(folder, tensors)
    loaded = load(folder / file, "--dtype", "fp16", device=device)
    assert_ranks_hold(loaded.ranks, [tensors | {"weight": tensors["weight"].half()}])
