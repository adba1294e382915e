"""Recording a loader, with no engine: each loader here also runs on the real tensors."""

import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpload
from support.checkpoints import write_safetensors
from support.gloo import on_gloo_ranks
from support.models import random_tensors
from tpload._engines.feed import Feed
from tpload._engines.rounds import Source
from tpload._engines.writes import Footprint

LAYERS = 3
STORED = random_tensors({f"layers.{i}.w": (8, 12) for i in range(LAYERS)}, torch.float32)
BYTES = sum(each.nbytes for each in STORED.values())


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def padded(held, w):
    held[:5].copy_(w[3:])
    held[5:].fill_(0)


def interleaved(held, w):
    held[:, ::2] = w[:, :6]
    held[:, 1::2] = w[:, 6:]


def changed_after_a_clone(held, w):
    before, rows = w.clone(), w[:4]
    w.mul_(2)
    held[:4], held[4:] = before[:4], rows


def transposed_in_place(held, w):
    w.t_()
    held.view(w.shape).copy_(w)


def through_a_temporary(held, w):
    wider = torch.zeros(8, 20)
    wider[:, 2:14] = w
    held.copy_(wider[:, :12])


def read_by_a_thread(held, w):
    held.copy_(w)
    in_thread(lambda: held.detach().add_(w))


def resized(held, w):
    wider = torch.zeros(8, 20)
    wider[:, :12] = w
    wider[7, 12:].resize_(1 << 16)
    held.copy_(wider[:, :12])


def by_strides(held, w):
    w = w.t()
    held.view(-1).copy_((w if w.is_contiguous() else w.contiguous()).view(-1) + 1)


BOXES = {
    "whole": lambda held, w: held.copy_(w),
    "columns": lambda held, w: held[:, :4].copy_(w.narrow(1, 8, 4)),
    "transposed": lambda held, w: held.view(12, 8).copy_(w.T.contiguous()),
    "swapped halves": lambda held, w: held.copy_(torch.cat(w.chunk(2)[::-1])),
    "by heads": lambda held, w: held.view(2, 4, 12).copy_(w.reshape(2, 4, 12)),
    "one element": lambda held, w: held[0, :1].copy_(w[3, 5]),
    "cast": lambda held, w: held.view(torch.bfloat16)[:, :12].copy_(w),
    "cast first": lambda held, w: held.view(torch.half)[:, 12:].copy_(w.to("cpu", torch.half)),
    "as bytes": lambda held, w: held.view(torch.int32).copy_(w.view(torch.int32)),
    "stacked": lambda held, w: held.view(2, 8, 6).copy_(torch.stack(w.split(6, dim=1))),
    "twice": lambda held, w: held[:4].copy_(w[:4]).copy_(w[4:]),
    "padded": padded,
    "interleaved": interleaved,
}
OTHERS = {
    "computed": lambda held, w: held.copy_(w.exp()),
    "cast twice": lambda held, w: held.copy_(w.bfloat16()),
    "cast to integers": lambda held, w: held.view(torch.int32).copy_(w),
    "broadcast": lambda held, w: held.copy_(w[2]),
    "every other row": lambda held, w: held[:4].copy_(w[::2]),
    "gathered": lambda held, w: held[:2].copy_(w[[5, 1]]),
    "scattered": lambda held, w: held.__setitem__([5, 1], w[:2]),
    "item": lambda held, w: held.fill_(w[1, 1].item()),
    "numpy": lambda held, w: held.copy_(torch.from_numpy(w.numpy() * 2)),
    "read back": lambda held, w: held.copy_(-held.copy_(w).exp()),
    "read back by a cast": lambda held, w: held.copy_(held.copy_(w).to(torch.half)),
    "read back as a list": lambda held, w: held.fill_(held.copy_(w).tolist()[2][3]),
    "overwritten": lambda held, w: held.copy_(w)[2:4, 3:].copy_(w[:2, :9]),
    "zeroed afterwards": lambda held, w: held.copy_(w)[:, 5].zero_(),
    "in another thread": lambda held, w: in_thread(lambda: held.detach().numpy().fill(w.sum())),
    "changed after a clone": changed_after_a_clone,
    "transposed in place": transposed_in_place,
    "through a temporary": through_a_temporary,
    "by strides": by_strides,
    "read by a thread": read_by_a_thread,
    "resized": resized,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(write_safetensors(tmp_path_factory.mktemp("feed") / "checkpoint", STORED))


def weights_of(feed, checkpoint, label=""):
    entries = feed.open(Source(checkpoint, {"staging": "1MiB"}, label=label))
    return feed.weights([entries[name] for name in sorted(entries)])


def fed(checkpoint, load_weights, group=None, records=True, ahead=1 << 20):
    feed = Feed(group, -1, ahead, records=records)
    with feed.running():
        load_weights(weights_of(feed, checkpoint))
    return feed


def assert_as_on_real_tensors(checkpoint, load, gather=iter, **settings):
    def load_into(held, weights):
        for i, (_, w) in enumerate(gather(weights)):
            load(held[i], w)

    expected, found = torch.ones(2, LAYERS, 8, 12)
    load_into(expected, [(name, each.clone()) for name, each in STORED.items()])
    feed = fed(checkpoint, lambda weights: load_into(found, weights), **settings)
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))
    return feed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("gather", [iter, list])
@pytest.mark.parametrize("name", BOXES | OTHERS)
def test_a_loader_cannot_tell(name, gather, mode, checkpoint):
    with mode():
        feed = assert_as_on_real_tensors(checkpoint, (BOXES | OTHERS)[name], gather)
    assert (feed.supply.whole_bytes == 0) == (name in BOXES)


def test_tensors_of_one_shape_are_told_apart_when_joined(checkpoint):
    held = torch.ones(LAYERS + 1, 4, 12)

    def load_weights(weights):
        first, second, third = (w for _, w in weights)
        held.view(-1, 12).copy_(torch.cat([torch.cat([third[:4], first[:4]]), second])[:])

    assert fed(checkpoint, load_weights).supply.whole_bytes == 0
    first, second, third = STORED.values()
    assert torch.equal(held.view(-1, 12), torch.cat([third[:4], first[:4], second]))


def test_only_what_is_copied_is_read(checkpoint):
    feed = assert_as_on_real_tensors(checkpoint, BOXES["columns"])
    assert feed.rounds.bytes_read == BYTES // 3
    assert f"read {BYTES // 3} bytes" in feed.summary()
    assert "0.00% fell back" in feed.summary()


@pytest.mark.parametrize("records", [True, False])
def test_whole_tensors_are_read_ahead_within_the_budget(records, checkpoint):
    feed = Feed(None, -1, 2 * BYTES // LAYERS, records=records)
    read = []
    with feed.running():
        for name, w in weights_of(feed, checkpoint):
            assert torch.equal(w, STORED[name])
            read.append(feed.rounds.bytes_read * LAYERS // BYTES)
    assert read == [2, 2, 3]
    assert "100.00% fell back" in feed.summary()


def test_what_the_model_keeps_becomes_an_ordinary_tensor(checkpoint):
    model = nn.Linear(12, 8)

    def load_weights(weights):
        first, second, third = (w for _, w in weights)
        model.rows, model.added, model.weight.data = first[2:], nn.Parameter(second), third

    fed(checkpoint, load_weights)
    first, second, third = STORED.values()
    assert (type(model.rows), type(model.added)) == (torch.Tensor, nn.Parameter)
    assert all(
        map(torch.equal, (model.rows, model.added, model.weight), (first[2:], second, third))
    )


def test_a_loaders_own_error_is_torchs(checkpoint):
    with pytest.raises(RuntimeError, match=r"size of tensor a \(5\) must match"):
        fed(checkpoint, lambda weights: [torch.ones(8, 5).copy_(w) for _, w in weights])


def test_footprints_meet_whenever_elements_do():
    torch.manual_seed(0)
    cube = torch.arange(120).view(4, 5, 6)

    def draw():
        cuts = [sorted(torch.randperm(n + 1)[:2].tolist()) for n in cube.shape]
        return cube[tuple(slice(*cut, int(torch.randint(1, 3, ()))) for cut in cuts)].mT

    for a, b in ((draw(), draw()) for _ in range(500)):
        assert (
            Footprint.of(a).may_meet(Footprint.of(b))
            or not torch.isin(a.flatten(), b.flatten()).any()
        )


def load_on_two_ranks(checkpoint):
    rank, group = dist.get_rank(), dist.group.WORLD

    def own_columns(held, w):
        held[:, :6].copy_(w.chunk(2, 1)[rank])

    for load in (own_columns, BOXES["whole"], OTHERS["computed"]):
        assert assert_as_on_real_tensors(checkpoint, load, group=group).rounds.bytes_read == BYTES
    # One rank needs a round for each tensor, and the other just one.
    load = [BOXES["whole"], OTHERS["computed"]][rank]
    assert_as_on_real_tensors(checkpoint, load, group=group, ahead=1)

    # Rank 0 needs a round while rank 1 is already on its way into a collective.
    def summed(held, w):
        held.copy_(w.exp() if rank == 0 else w)
        dist.all_reduce(torch.ones(1))

    assert_as_on_real_tensors(checkpoint, summed, group=group, ahead=1)

    # Each rank has files of its own, with the same header.
    own = {name: each + rank for name, each in STORED.items()}
    path = write_safetensors(Path(f"{checkpoint}-{rank}"), own)
    held, feed = torch.ones(LAYERS, 8, 12), Feed(group, -1, 1, records=True)
    with feed.running():
        for i, (_, w) in enumerate(weights_of(feed, str(path), label=path.name)):
            held[i] = w
    assert torch.equal(held, torch.stack(list(own.values())))

    def fail_on_rank_1(weights):
        for _, w in weights:
            torch.ones(8, 12).copy_(w)
            if rank == 1:
                raise KeyError("no such parameter")

    with pytest.raises([tpload.Error, KeyError][rank], match="no such parameter"):
        fed(checkpoint, fail_on_rank_1, group)


def test_ranks_share_reads_differ_and_fail_together(checkpoint):
    on_gloo_ranks(2, load_on_two_ranks, checkpoint)
