"""Staging, reading and exchange: the same bits every way, and each stored byte read once."""

import shutil

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.models import Llama
from support.reference import slices

MANY_SMALL = Llama(heads=6, kv_heads=3, layers=300)
FEW_LARGE = Llama(head_dim=32, vocabulary=4099, layers=1)


@pytest.mark.parametrize("exchange", ["always", "never"])
@pytest.mark.parametrize("model", [MANY_SMALL, FEW_LARGE], ids=["many small", "few large"])
def test_smallest_staging(load, folder, device, model, exchange):
    write_hf(folder, model)
    options = ("--staging", "1MiB", "--exchange", exchange, "--dtype", "fp32")
    loaded = load(folder, *options, ranks=3, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 3, dtype=torch.float32))


def test_one_row_larger_than_the_staging(load, folder, device):
    tensors = {"row": torch.arange(2 * 700_001, dtype=torch.int32).reshape(2, -1)}
    write_safetensors(folder, tensors)
    options = ("--staging", "1MiB", "--exchange", "always", "--dp", 2)
    assert_ranks_hold(load(folder, *options, ranks=2, device=device).ranks, [tensors] * 2)


@pytest.mark.parametrize("io", ["auto", "cached", "direct", "buffered"])
@pytest.mark.parametrize(("threads", "exchange"), [(1, "always"), (3, "never")])
def test_every_way_of_reading(load, folder, io, threads, exchange):
    write_meta(folder, FEW_LARGE, 3, embedding_axis=1)
    loaded = load(folder, "--io", io, "--threads", threads, "--exchange", exchange, ranks=2)
    assert_ranks_hold(loaded.ranks, slices(FEW_LARGE.meta_tensors(), FEW_LARGE, 2))


@pytest.mark.parametrize("exchange", ["auto", "always"])
@pytest.mark.parametrize("dp", [1, 2])
def test_each_stored_byte_is_read_once(load, folder, dp, exchange):
    model = Llama(kv_heads=1)
    report = load(write_hf(folder, model), "--dp", dp, "--exchange", exchange, ranks=4).report
    assert report["bytes_read"] == byte_count(model.hf_tensors())
    assert sum(rank["bytes_sent"] for rank in report["ranks"]) > 0


def test_without_exchange_each_rank_reads_its_own(load, folder):
    model = Llama(vocabulary=48)
    report = load(write_hf(folder, model), "--exchange", "never", ranks=3).report
    for rank, tensors in zip(report["ranks"], slices(model.hf_tensors(), model, 3), strict=True):
        assert rank["bytes_sent"] == 0
        assert rank["bytes_read"] >= byte_count(tensors)


@pytest.mark.long
def test_tensor_beyond_4_gib_is_exchanged(load, folder, tmp_path):
    count, step = (4 * 2**30 + 16) // 8, 2**24
    try:
        write_safetensors(folder, {"huge": torch.arange(count)})
        loaded = load(folder, "--dp", 2, "--exchange", "always", ranks=2, deadline=900)
        assert loaded.report["bytes_read"] == 8 * count
        assert [held["huge"].shape for held in loaded.ranks] == [(count,)] * 2
        for held in loaded.ranks:
            for start in range(0, count, step):
                end = min(start + step, count)
                assert torch.equal(held["huge"][start:end], torch.arange(start, end)), start
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.parametrize("tp", [2, 3])
def test_wide_columns_are_scattered_from_the_page_cache(folder, load, device, tp):
    model = Llama(heads=6, kv_heads=6, head_dim=128, layers=1, dtype=torch.float32)
    loaded = load(write_hf(folder, model), "--io", "cached", ranks=tp, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, tp))
