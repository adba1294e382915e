"""Meta checkpoints: any number of shards onto any number of ranks."""

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import meta_shards, write_meta, write_meta_shards
from support.models import Llama
from support.reference import slices


@pytest.mark.parametrize("exchange", ["always", "never"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("shards", [1, 2, 3, 4])
def test_any_shard_count_loads_at_any_size(load, folder, shards, ranks, exchange):
    model = Llama()
    write_meta(folder, model, shards, embedding_axis=(shards + ranks) % 2)
    loaded = load(folder, "--exchange", exchange, ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, ranks))


@pytest.mark.parametrize("embedding_axis", [0, 1], ids=["rows", "columns"])
def test_embedding_ends_split_by_rows(load, folder, device, embedding_axis):
    model = Llama()
    write_meta(folder, model, 2, embedding_axis=embedding_axis)
    loaded = load(folder, "--exchange", "always", ranks=3, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, 3))


@pytest.mark.parametrize(("shards", "kv_heads"), [(8, 8), (12, 12)])
def test_many_shards_merge_onto_two_ranks(load, folder, shards, kv_heads):
    model = Llama(kv_heads=kv_heads, vocabulary=48)
    write_meta(folder, model, shards)
    assert_ranks_hold(load(folder, ranks=2).ranks, slices(model.meta_tensors(), model, 2))


@pytest.mark.parametrize("split", [torch.chunk, torch.tensor_split], ids=["chunk", "tensor_split"])
def test_shards_may_be_uneven(load, folder, split):
    model = Llama(ffn_multiple=2, vocabulary=52)
    write_meta(folder, model, 3, split=split)
    assert_ranks_hold(load(folder, ranks=2).ranks, slices(model.meta_tensors(), model, 2))


@pytest.mark.parametrize("embedding_axis", [0, 1], ids=["rows", "columns"])
def test_llama_2_params_and_rotary_table(load, folder, embedding_axis):
    model = Llama(heads=12, head_dim=8)
    params = model.meta_params() | {"vocab_size": -1}
    del params["n_kv_heads"]
    table = {"rope.freqs": torch.ones(4)}
    shards = [shard | table for shard in meta_shards(model, 2, embedding_axis)]
    write_meta_shards(folder, shards, params)
    assert_ranks_hold(load(folder, ranks=3).ranks, slices(model.meta_tensors(), model, 3))


@pytest.mark.parametrize("exchange", ["always", "never"])
def test_every_rank_takes_the_first_shards_copy_of_a_norm(load, folder, exchange):
    model = Llama()
    shards = meta_shards(model, 2)
    shards[1]["norm.weight"] += 0.5
    write_meta_shards(folder, shards, model.meta_params())
    loaded = load(folder, "--exchange", exchange, ranks=2)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, 2))
