"""Which rank holds what: repeated KV heads, padding, ties, uneven sizes and replicas."""

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.loading import try_load
from support.models import Gpt2, Llama
from support.reference import slices


@pytest.mark.parametrize("exchange", ["always", "never"])
@pytest.mark.parametrize(("kv_heads", "ranks"), [(1, 3), (2, 4), (2, 6)])
def test_kv_heads_repeat_when_ranks_outnumber_them(load, folder, kv_heads, ranks, exchange):
    model = Llama(kv_heads=kv_heads)
    write_hf(folder, model)
    loaded = load(folder, "--exchange", exchange, ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, ranks))


@pytest.mark.parametrize("vocabulary", [34, 5], ids=["part of a rank", "a whole rank"])
def test_vocabulary_is_padded_with_zeros_and_merges_back(load, folder, device, vocabulary):
    model = Llama(vocabulary=vocabulary)
    split = load(write_hf(folder, model), ranks=4, device=device)
    assert_ranks_hold(split.ranks, slices(model.hf_tensors(), model, 4))
    assert_ranks_hold(load(split.folder, device=device).ranks, [model.hf_tensors()])


def test_tie_is_held_and_saved_once(load, folder, device):
    model = Llama(tied=True)
    loaded = load(write_hf(folder, model), ranks=2, device=device)
    expected = slices(model.hf_tensors(), model, 2)
    assert_ranks_hold(loaded.ranks, expected)
    placed = [rank["bytes_placed"] for rank in loaded.report["ranks"]]
    assert placed == [byte_count(tensors) for tensors in expected]


def test_tie_stored_apart_loads_apart(load, folder):
    model = Llama()
    write_safetensors(folder, model.hf_tensors(), Llama(tied=True).hf_config())
    assert_ranks_hold(load(folder, ranks=2).ranks, slices(model.hf_tensors(), model, 2))


@pytest.mark.parametrize(
    ("model", "ranks"),
    [
        pytest.param(Llama(kv_heads=8), 3, id="kv groups"),
        pytest.param(Llama(ffn_multiple=1), 3, id="ffn rows"),
        pytest.param(Llama(heads=6, kv_heads=2), 4, id="query heads of a group"),
        pytest.param(Gpt2(), 5, id="fused heads"),
    ],
)
def test_uneven_sizes_load_with_the_flag(load, folder, model, ranks):
    write_hf(folder, model)
    loaded = load(folder, "--uneven", ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, ranks))


def test_uneven_sizes_need_the_flag(folder):
    try_load(write_hf(folder, Llama(kv_heads=8)), ranks=3).failed(2, "--uneven")


@pytest.mark.parametrize("exchange", ["always", "never"])
def test_replicas_hold_the_same_slices(load, folder, device, exchange):
    model = Llama()
    write_meta(folder, model, 3)
    loaded = load(folder, "--dp", 2, "--exchange", exchange, ranks=4, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, tp=2, dp=2))


def test_mesh_must_match_the_job(folder):
    try_load(write_hf(folder, Llama()), "--tp", 4, ranks=2).failed(2)


def test_tensor_without_a_rule_is_never_silently_replicated(load, folder):
    model, name = Llama(), "model.layers.0.adapter.weight"
    tensors = model.hf_tensors() | {name: torch.arange(16.0).reshape(4, 4).to(model.dtype)}
    write_safetensors(folder, tensors, model.hf_config())
    try_load(folder, ranks=2).failed(2, name)
    assert_ranks_hold(load(folder).ranks, [tensors])


def test_unknown_architecture_cannot_split(folder):
    write_safetensors(folder, Llama().hf_tensors(), {"model_type": "unheard_of"})
    try_load(folder, ranks=2).failed(2, "unheard_of")
