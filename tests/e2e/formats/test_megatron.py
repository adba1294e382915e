"""Megatron's mp_rank folders. test_megatron_writer.py has those that megatron-core writes."""

import json
import shutil

import pytest
import torch

from support.bits import assert_ranks_hold
from support.command import run
from support.inspection import facts_of
from support.loading import try_load
from support.megatron import (
    as_legacy,
    llama_args,
    llama_weights,
    stage_state,
    write_megatron,
    write_rank,
)
from support.models import Llama
from support.reference import slices

MODEL = Llama(heads=8, kv_heads=4, layers=5)
THREE_AND_TWO = [[[0, 1, 2]], [[3, 4]]]


@pytest.fixture
def step(folder):
    """The iteration's folder of a sound checkpoint at tp 2, in stages of 3 and 2 layers."""
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 2, 2), THREE_AND_TWO)
    return folder / "iter_0000070"


@pytest.mark.parametrize("ranks", [1, 4])
def test_layers_get_their_numbers_in_the_whole_model(load, folder, step, ranks):
    loaded = load(folder, "--layout", "hf", ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, ranks))


@pytest.mark.parametrize("ranks", [1, 4])
def test_biases_follow_their_weights_rows(load, folder, ranks):
    model = Llama(heads=8, kv_heads=4, vocabulary=64)
    weights = llama_weights(model, biases=True)
    write_megatron(folder, weights, llama_args(model, 2, 1, add_bias_linear=True))
    args = llama_args(model, ranks, 1, add_bias_linear=True)
    expected = [stage_state(weights, range(2), args, rank) for rank in range(ranks)]
    for state in expected:
        for layer in range(2):
            del state[f"decoder.layers.{layer}.self_attention.linear_qkv._extra_state"]
    assert_ranks_hold(load(folder, ranks=ranks).ranks, expected)


def test_virtual_stages_go_round_the_pipeline(load, folder):
    layers = [[[0], [2, 3]], [[1], [4]]]
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 2, 2), layers)
    assert_ranks_hold(load(folder, "--layout", "hf").ranks, [MODEL.hf_tensors()])


@pytest.mark.parametrize("convert", [dict, as_legacy], ids=["core", "legacy"])
def test_last_stages_copy_of_a_tied_head_is_dropped(load, folder, convert):
    model = Llama(heads=8, kv_heads=4, layers=5, tied=True)
    write_megatron(folder, model.hf_tensors(), llama_args(model, 2, 2), THREE_AND_TWO, convert)
    assert_ranks_hold(load(folder, "--layout", "hf").ranks, [model.hf_tensors()])


@pytest.mark.parametrize(
    "inner",
    [
        "",
        "iter_0000070",
        "iter_0000070/mp_rank_01_000/",
        "iter_0000070/mp_rank_00_001/model_optim_rng.pt",
    ],
)
def test_any_path_within_names_the_whole_step(folder, step, inner):
    facts = facts_of(f"{folder}/{inner}")
    assert (facts["format"], facts["architecture"], facts["shards"]) == ("megatron", "llama", 2)
    assert (len(facts["files"]), facts["missing"]) == (4, [])
    assert facts["skipped"].count("optimizer") == 1


@pytest.mark.parametrize("path", [".", "model_optim_rng.pt", "../mp_rank_01_000/."])
def test_a_path_that_hides_the_rank_folder_names_the_whole_step(step, monkeypatch, path):
    monkeypatch.chdir(step / "mp_rank_01_000")
    assert len(facts_of(path)["files"]) == 4


def test_one_ranks_file_never_passes_for_a_model(folder, step, tmp_path):
    (tmp_path / "link").symlink_to(step / "mp_rank_00_001")
    try_load(folder, "--overlay", tmp_path / "link").failed(1, "one rank's part")
    copy = shutil.copy(step / "mp_rank_00_001" / "model_optim_rng.pt", tmp_path / "copy.pt")
    run("inspect", copy).failed(1, "copy.pt", "one rank's part")


def test_tracker_chooses_the_step(folder, step):
    shutil.copytree(step, folder / "release")
    tracker = folder / "latest_checkpointed_iteration.txt"
    assert facts_of(folder)["other_sets"] == ["release"]
    tracker.write_text("release\r\n")
    assert facts_of(folder)["other_sets"] == [step.name]
    tracker.write_text("80\n")
    run("inspect", folder).failed(1, "iter_0000080", step.name)
    tracker.write_text("")
    run("inspect", folder).failed(1, tracker.name, "number")


@pytest.mark.parametrize("lost", ["mp_rank_00_000", "mp_rank_01_*", "mp_rank_*_001"])
def test_missing_rank_folder_is_named(folder, step, lost):
    paths = sorted(step.glob(lost))
    for path in paths:
        shutil.rmtree(path)
    run("inspect", folder).failed(1, paths[0].name, "tp 2", "2 pipeline stages")


def test_folders_of_another_save(folder, step):
    shutil.copytree(step / "mp_rank_00_000", step / "mp_rank_02_000")
    run("inspect", folder).failed(1, "mp_rank_02_000", "tp 2")
    write_rank(folder, "mp_rank_02_000", llama_args(MODEL, 2, 2), [{}], iteration=60)
    run("inspect", folder).failed(1, "mp_rank_02_000", "different saves")


def test_stages_that_lack_a_layer(folder):
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 1, 2), [[[0, 1]], [[3, 4]]])
    run("inspect", folder).failed(1, "4 layers", "say 5")


def test_version_with_another_qkv_order_is_refused(folder):
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 1, 1), checkpoint_version=1.0)
    run("inspect", folder).failed(1, "model_optim_rng.pt", "checkpoint_version")


def test_config_file_stands_in_for_args(load, folder):
    args = llama_args(MODEL, 2, 2)
    write_megatron(folder, MODEL.hf_tensors(), args, THREE_AND_TWO)
    for path in folder.glob("*/*/*.pt"):
        torch.save({"model": torch.load(path, weights_only=False)["model"]}, path)
    run("inspect", folder).failed(2, "config.json")
    (folder / "config.json").write_text(json.dumps(MODEL.hf_config()))
    assert_ranks_hold(load(folder, "--layout", "hf").ranks, [MODEL.hf_tensors()])


@pytest.mark.parametrize(
    "changes", [{"vocab_size": None}, {"vocab_size": 20}, {"tokenizer_type": "NullTokenizer"}]
)
def test_padding_stays_unless_args_give_the_true_vocabulary(folder, changes):
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 2, 1, **changes))
    assert facts_of(folder)["tensors"][0]["shape"] == [64, MODEL.hidden]


@pytest.mark.parametrize("flag", ["apply_layernorm_1p", "rotary_interleaved"])
def test_weights_with_another_meaning_do_not_pass_for_llama(folder, flag):
    write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 1, 1, **{flag: True}))
    assert facts_of(folder)["architecture"] is None


@pytest.mark.parametrize("spelling", ["local_experts.{0}.{1}.weight", "{1}.weight{0}"])
def test_experts_get_their_numbers_in_the_whole_model(load, folder, spelling):
    args = llama_args(MODEL, 1, 1, num_layers=1, num_experts=4, expert_model_parallel_size=2)
    shapes = {"linear_fc1": (2 * MODEL.ffn, MODEL.hidden), "linear_fc2": (MODEL.hidden, MODEL.ffn)}
    prefix, expected = "decoder.layers.0.mlp.experts.", {}
    for rank in range(2):
        state = {"decoder.layers.0.mlp.router.weight": torch.ones(4, MODEL.hidden).bfloat16()}
        expected |= state
        for expert in (2 * rank, 2 * rank + 1):
            for layer, shape in shapes.items():
                weight = torch.full(shape, expert, dtype=torch.bfloat16)
                state[prefix + spelling.format(expert % 2, layer)] = weight
                expected[f"{prefix}local_experts.{expert}.{layer}.weight"] = weight
        write_rank(folder, f"mp_rank_00_{rank:03}", args, [state])
    assert_ranks_hold(load(folder).ranks, [expected])
