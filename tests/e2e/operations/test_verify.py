"""`tpload verify` and `tpload load --verify` catch damage, and name it."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import meta_shards, write_hf, write_meta_shards, write_safetensors
from support.command import WARNING, run
from support.loading import try_load
from support.models import Gpt2, Llama
from support.resharding import data_ranges, faulty, flip_bit, kinds_and_tensors, reshard, verify

DOWN = "model.layers.1.mlp.down_proj.weight"
NORM = "model.norm.weight"


def rank_file(folder, rank):
    return folder / f"model-rank-{rank}-part-0.safetensors"


@pytest.fixture
def saved(folder, tmp_path):
    return reshard(write_hf(folder, Llama()), tmp_path / "saved", "--tp", 4)


def test_whole_checkpoints_pass(folder, saved):
    count = len(Llama().hf_tensors())
    clean = {"ok": True, "tensors": count, "errors": [], "warnings": []}
    assert verify(saved, "--strict", ranks=2) == clean | {"digests_checked": count}
    assert verify(folder, "--strict") == clean | {"digests_checked": 0}
    assert "no recorded digests" in run("verify", folder).succeeded().stdout


def test_any_flipped_bit_is_caught_and_named(folder, tmp_path):
    saved = reshard(write_hf(folder, Llama()), tmp_path / "saved", "--tp", 4, "--dp", 2)
    chance = random.Random(6)
    for _ in range(12):
        rank = chance.randrange(8)
        path = rank_file(saved, rank)
        name, offsets = chance.choice(sorted(data_ranges(path).items()))
        flip = (path, chance.choice(offsets), chance.randrange(8))
        flip_bit(*flip)
        verdict = verify(saved)
        findings = verdict["errors"] + verdict["warnings"]
        assert {finding["tensor"] for finding in findings} == {name, None}
        [damaged] = [error for error in verdict["errors"] if error["kind"] == "file"]
        assert str(path) in damaged["message"]
        flip_bit(*flip)
    assert verify(saved, "--strict")["ok"]


def test_flipped_bit_in_padding_is_caught(saved):
    path = rank_file(saved, 3)
    flip_bit(path, data_ranges(path)["lm_head.weight"][-1])
    run("verify", saved).failed(1, path)


def test_swapped_rows_are_caught(saved):
    tensors = load_file(rank_file(saved, 2))
    tensors[DOWN][[3, 4]] = tensors[DOWN][[4, 3]]
    save_file(tensors, rank_file(saved, 2))
    assert kinds_and_tensors(verify(saved)["errors"]) == {("digest", DOWN), ("file", None)}


def swap(one, two):
    spare = one.rename(one.with_name("spare"))
    two.rename(one)
    spare.rename(two)


def test_swapped_shard_files_never_load(saved, tmp_path):
    one, two = rank_file(saved, 1), rank_file(saved, 2)
    swap(one, two)
    for command, ranks in [
        (("load", saved, "--device", "cpu"), 2),
        (("reshard", saved, tmp_path / "out"), 1),
        (("verify", saved), 1),
    ]:
        message = run(*command, ranks=ranks).failed(1, one, two, "rank 1", "rank 2")
        assert rank_file(saved, 0).name not in message


def test_a_file_of_another_save_never_loads(saved, tmp_path):
    tensors = Llama().hf_tensors()
    tensors[DOWN][0, -1] += 1
    write_safetensors(tmp_path / "tuned", tensors, Llama().hf_config())
    other = reshard(tmp_path / "tuned", tmp_path / "other", "--tp", 4)
    rank_file(other, 3).replace(rank_file(saved, 3))
    try_load(saved).failed(1, rank_file(saved, 3), "another save")


def test_swapped_files_without_labels_are_caught_by_their_digests(saved):
    one, two = rank_file(saved, 1), rank_file(saved, 2)
    for path in (one, two):
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    swap(one, two)
    named = {tensor for _, tensor in kinds_and_tensors(verify(saved)["errors"])}
    assert named == {name for name in Llama().hf_tensors() if "norm" not in name} | {None}
    message = try_load(saved, "--verify", ranks=2).failed(1, "embed_tokens", one, two)
    assert rank_file(saved, 0).name not in message


@pytest.mark.parametrize("options", [(), ("--exchange", "never"), ("--layout", "vllm")])
def test_load_names_tensor_rank_and_file_of_a_flipped_bit(saved, options):
    path = rank_file(saved, 3)
    flip_bit(path, data_ranges(path)[DOWN][77], 5)
    message = try_load(saved, "--verify", *options, ranks=2).failed(1, DOWN, "rank 1", path)
    assert rank_file(saved, 2).name not in message


@pytest.mark.parametrize("options", [(), ("--dtype", "fp32"), ("--to", "meta")])
def test_reshard_never_passes_damage_on(saved, tmp_path, options):
    path = rank_file(saved, 1)
    flip_bit(path, data_ranges(path)[DOWN][0])
    run("reshard", saved, tmp_path / "out", *options).failed(1, "down_proj", path)
    try_load(tmp_path / "out").failed(1)


def test_save_never_passes_damage_on(saved, tmp_path):
    path = rank_file(saved, 1)
    flip_bit(path, data_ranges(path)[DOWN][0])
    try_load(saved, "--save", tmp_path / "out").failed(1, DOWN, path)
    assert not (tmp_path / "out").exists()


def test_reshard_finds_damage_under_an_overlay(saved, tmp_path):
    path = rank_file(saved, 1)
    flip_bit(path, data_ranges(path)[DOWN][0])
    overlay = write_safetensors(tmp_path / "top", {"model.norm.weight": torch.ones(Llama().hidden)})
    run("reshard", saved, tmp_path / "out", "--overlay", overlay).failed(1, path, "digest")


@pytest.mark.parametrize(
    "options",
    [
        ("--exchange", "always", "--dtype", "fp16", "--layout", "meta"),
        ("--exchange", "never", "--dp", 2, "--layout", "vllm"),
        ("--pp", 2, "--staging", "1MiB"),
    ],
)
def test_verified_load_of_a_whole_checkpoint_passes(folder, tmp_path, device, options):
    model = Llama(kv_heads=1, tied=True)
    tensors = model.hf_tensors()
    tensors[DOWN][0, 0] = torch.nan
    write_safetensors(folder, tensors, model.hf_config())
    saved = reshard(folder, tmp_path / "saved", "--tp", 3)
    outcome = try_load(saved, "--verify", *options, ranks=4, device=device).succeeded()
    assert "Verified" in outcome.stdout


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, ("--io", "cached")),
        (2, ("--io", "cached", "--exchange", "always")),
        (2, ("--io", "direct", "--dtype", "fp32")),
        (4, ("--io", "cached", "--exchange", "never", "--dp", 2)),
        (5, ("--io", "cached", "--dp", 5, "--dtype", "fp32")),
    ],
)
def test_rows_that_are_read_in_place_are_verified(folder, tmp_path, ranks, options):
    model, name = Llama(layers=1, ffn_multiple=12288), "model.layers.0.mlp.down_proj.weight"
    saved = reshard(write_hf(folder, model), tmp_path / "saved")
    try_load(saved, "--verify", *options, ranks=ranks).succeeded()
    flip_bit(rank_file(saved, 0), data_ranges(rank_file(saved, 0))[name][-1] - 1)
    try_load(saved, "--verify", *options, ranks=ranks).failed(1, name, "recorded digest")


@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_load_catches_a_bit_flipped_in_the_exchange(folder, dtype):
    # So wide that half of it is a message of its own, and no other has that size.
    model, name = Llama(layers=1, ffn_multiple=12288), "model.layers.0.mlp.down_proj.weight"
    network = faulty("network", message_bytes=model.hf_tensors()[name].nbytes // 2)
    load = ("load", write_hf(folder, model), "--device", "cpu", "--exchange", "always")
    outcome = run(*load, "--dtype", dtype, "--verify", ranks=2, rank_environment=network)
    outcome.failed(1, name, "memory of rank", folder / "model.safetensors")


def test_verify_and_save_refuse_modules_on_disk(folder, tmp_path):
    offload = ("--device-map", "auto", "--max-memory", "0=300KB", "--offload-dir", tmp_path / "o")
    write_hf(folder, Llama())
    try_load(folder, *offload, "--verify").failed(2, "mapped to disk")
    try_load(folder, *offload, "--save", tmp_path / "out").failed(2, "mapped to disk")


def test_digests_of_another_architecture_are_a_warning(folder, tmp_path):
    saved = reshard(write_hf(folder, Llama()), tmp_path / "saved", "--layout", "meta")
    verdict = verify(saved, "--model", "none")
    assert (verdict["digests_checked"], kinds_and_tensors(verdict["warnings"])) == (
        0,
        {("digest", None)},
    )


def test_an_architecture_that_does_not_fit_is_a_warning(folder):
    tensors = Llama().hf_tensors() | {NORM: torch.ones(7)}
    write_safetensors(folder, tensors, Llama().hf_config() | {"model_type": "granite"})
    assert kinds_and_tensors(verify(folder)["warnings"]) == {("architecture", None)}
    assert run("verify", folder, "--strict").status == 1


def test_drifted_replica_is_a_warning_with_its_size(folder):
    shards = meta_shards(Llama(dtype=torch.float32), 3)
    shards[2]["norm.weight"][5] += 0.005
    write_meta_shards(folder, shards, Llama().meta_params())
    [warning] = verify(folder)["warnings"]
    assert (warning["kind"], warning["tensor"]) == ("replica", "norm.weight")
    assert warning["differing_elements"] == 1
    assert warning["max_difference"] == pytest.approx(0.005, rel=1e-3)
    assert WARNING in run("verify", folder).succeeded().stderr
    run("verify", folder, "--strict").failed(1, "norm.weight", "consolidated.02.pth")


def test_nan_infinity_and_zeros_are_warnings(folder):
    tensors = {
        str(dtype): torch.linspace(1, 2, 300).to(dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    }
    for tensor in tensors.values():
        tensor[[7, 299]], tensor[100] = torch.nan, -torch.inf
    expected = {(kind, name) for name in tensors for kind in ("nan", "infinity")}
    tensors |= {
        "fp8": torch.tensor([448, torch.nan]).to(torch.float8_e4m3fn),
        "largest": torch.full((99,), 65504, dtype=torch.float16),
        "bias": torch.zeros(4096),
        "holed": torch.rand(200, 1000) + 1,
        "sparse": torch.eye(500),
    }
    tensors["holed"].view(-1)[15_500:16_600] = 0  # Across the end of a band.
    write_safetensors(folder, tensors)
    warnings = verify(folder, "--staging", "1MiB", ranks=2)["warnings"]
    assert kinds_and_tensors(warnings) == expected | {("nan", "fp8"), ("zeros", "holed")}
    assert all("2 elements" in w["message"] for w in warnings[:8] if w["kind"] == "nan")
    assert len(verify(folder, "--strict")["errors"]) == len(warnings)


def test_short_file_of_a_further_replica_is_caught(folder, tmp_path):
    saved = reshard(write_hf(folder, Llama()), tmp_path / "saved", "--dp", 2)
    rank_file(saved, 1).write_bytes(rank_file(saved, 1).read_bytes()[:-1])
    run("verify", saved).failed(1, rank_file(saved, 1))


def test_format_layout_and_padding_make_no_difference(folder, tmp_path):
    write_hf(folder, Llama())
    fused = reshard(folder, tmp_path / "fused", "--tp", 4, "--layout", "vllm")
    meta = reshard(folder, tmp_path / "meta", "--tp", 3, "--to", "meta")
    assert "bit for bit" in run("verify", fused, meta, ranks=2).succeeded().stdout


def test_a_base_prefix_makes_no_difference(folder, tmp_path):
    bare = {name.removeprefix("transformer."): t for name, t in Gpt2().hf_tensors().items()}
    write_safetensors(tmp_path / "bare", bare, Gpt2().hf_config())
    assert verify(write_hf(folder, Gpt2()), tmp_path / "bare")["ok"]


def test_comparison_names_each_tensor_that_differs_and_how_much(saved, tmp_path):
    original, changed = Llama().hf_tensors(), Llama().hf_tensors()
    changed[DOWN][2:5, 100] += 0.5
    changed[NORM] = changed[NORM].float()
    changed["extra"] = torch.ones(2)
    other = write_safetensors(tmp_path / "other", changed, Llama().hf_config())
    errors = {error["tensor"]: error for error in verify(saved, other, ranks=2)["errors"]}
    kinds = {name: error["kind"] for name, error in errors.items()}
    assert kinds == {DOWN: "values", NORM: "dtype", "extra": "missing"}
    distance = (changed[DOWN].double() - original[DOWN].double()).abs().max().item()
    assert (errors[DOWN]["differing_elements"], errors[DOWN]["max_difference"]) == (3, distance)
    assert errors[NORM]["differing_elements"] == 0
    assert all(name in run("verify", saved, other).stdout for name in kinds)


def test_comparison_reports_shapes(folder, tmp_path):
    write_safetensors(folder, {"weight": torch.ones(2, 3)})
    other = write_safetensors(tmp_path / "other", {"weight": torch.ones(3, 2)})
    assert kinds_and_tensors(verify(folder, other)["errors"]) == {("shape", "weight")}
