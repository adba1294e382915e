"""What torch.save writes besides plain tensors."""

import os
from collections import OrderedDict

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import meta_shards, write_meta_shards
from support.models import Llama
from support.reference import slices


def transposed(shard):
    return {name: tensor.t().contiguous().t() for name, tensor in shard.items()}


def with_gaps(shard):
    def spread(tensor):
        wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 3), -7)
        return wide[..., 3::2].copy_(tensor)

    return {name: spread(tensor) for name, tensor in shard.items()}


def in_one_storage(shard):
    flat = torch.cat([tensor.flatten() for tensor in shard.values()])
    parts = flat.split([tensor.numel() for tensor in shard.values()])
    return {name: part.view_as(shard[name]) for name, part in zip(shard, parts, strict=True)}


def as_parameters(shard):
    state = OrderedDict((name, torch.nn.Parameter(tensor)) for name, tensor in shard.items())
    state._metadata = {"": {"version": 1}}
    return state


@pytest.mark.parametrize("exchange", ["always", "never"])
@pytest.mark.parametrize("store", [transposed, with_gaps, in_one_storage, as_parameters])
def test_views_load_as_their_values(load, folder, store, exchange):
    model = Llama()
    write_meta_shards(folder, map(store, meta_shards(model, 2)), model.meta_params())
    loaded = load(folder, "--exchange", exchange, ranks=3)
    assert_ranks_hold(loaded.ranks, slices(model.meta_tensors(), model, 3))


@pytest.mark.parametrize("protocol", [2, 4])
def test_lone_file_with_odd_views(load, tmp_path, device, protocol):
    cube = torch.arange(4 * 5 * 6, dtype=torch.float32).reshape(4, 5, 6)
    tensors = {
        "permuted": cube.permute(2, 0, 1),
        "window": cube[1:3, 2:, ::2],
        "expanded": cube[2, 1].expand(3, 6),
        "scalar": cube[3, 4, 5],
        "empty": cube[:0],
    }
    torch.save(tensors, tmp_path / "weights.pth", pickle_protocol=protocol)
    assert_ranks_hold(load(tmp_path / "weights.pth", device=device).ranks, [tensors])


@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_protocol_1(load, tmp_path, zipped):
    module = torch.nn.BatchNorm1d(300)
    saved = {"model": module.state_dict(keep_vars=True), "done": True, "seed": 2**70}
    path = tmp_path / "weights.pth"
    torch.save(saved, path, pickle_protocol=1, _use_new_zipfile_serialization=zipped)
    assert_ranks_hold(load(path).ranks, [module.state_dict()])


class MakesFolderWhenUnpickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_pickle_never_runs(load, folder, tmp_path):
    model, trace = Llama(), tmp_path / "code-ran"
    shard = model.meta_tensors() | {"payload": MakesFolderWhenUnpickled(trace)}
    write_meta_shards(folder, [shard], model.meta_params())

    assert_ranks_hold(load(folder).ranks, [model.meta_tensors()])
    assert not trace.exists()

    torch.load(folder / "consolidated.00.pth", weights_only=False)
    assert trace.exists(), "the payload is inert, so the check above shows nothing"
