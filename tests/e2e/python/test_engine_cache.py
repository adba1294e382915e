"""A second start leaves experts out of the recording, but only where no loader could tell."""

import logging
import threading

import pytest
import torch
from torch import nn

from support.checkpoints import write_safetensors
from support.engine_process import loads_in
from tpload._engines import prefetch
from tpload._engines.files import Files, Part
from tpload._engines.reader import Reader, Seat

LAYERS, EXPERTS = 2, 256
# All of a layer's but two samples and the last.
SPARED = LAYERS * 2 * (EXPERTS - 3)
SEEN = []


def stored(seed, order=None):
    torch.manual_seed(seed)
    tensors = {"a.order": torch.arange(EXPERTS) if order is None else order}
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            tensors |= {f"layers.{layer}.experts.{expert}.{x}": torch.randn(4, 6) for x in "uv"}
    return tensors


class Mixture(nn.Module):
    def __init__(self, column=0):
        super().__init__()
        self.column = column
        self.held = nn.Parameter(torch.ones(LAYERS, EXPERTS, 2, 3, 4), requires_grad=False)
        self.seen, self.total = set(), 0

    def load_weights(self, weights):
        for name, w in weights:
            if name == "a.order":
                self.order = w.tolist()
            else:
                _, layer, _, expert, half = name.split(".")
                self.load_expert(self.held[int(layer), :, "uv".index(half)], int(expert), w)
        self.finish()

    def load_expert(self, held, expert, w):
        held[self.order[expert]].copy_(w.narrow(1, self.column, 3).t())

    def finish(self):
        self.held[:, 7] += 1


class Remembering(Mixture):
    def load_expert(self, held, expert, w):
        super().load_expert(held, expert, w)
        self.seen.add((held.storage_offset(), expert))

    def finish(self):
        self.held += len(self.seen)


class NotingOne(Mixture):
    def load_expert(self, held, expert, w):
        super().load_expert(held, expert, w)
        if expert == 57:
            self.total += 1

    def finish(self):
        self.held += self.total


class Counting(Mixture):
    def load_weights(self, weights):
        count = 0

        def counted():
            nonlocal count
            for each in weights:
                count += 1
                yield each

        super().load_weights(counted())
        self.held += count


class UsingGlobals(Mixture):
    def load_expert(self, held, expert, w):
        super().load_expert(held, expert, w)
        SEEN.append(expert)

    def finish(self):
        self.held += len(SEEN)
        SEEN.clear()


class Computing(Mixture):
    def load_expert(self, held, expert, w):
        super().load_expert(held, expert, -w if expert == 57 else w)


class Filling(Mixture):
    def load_expert(self, held, expert, w):
        held[expert].zero_() if expert == 57 else super().load_expert(held, expert, w)


class Overwriting(Mixture):
    def load_expert(self, held, expert, w):
        super().load_expert(held, expert // 2, w)


class Collecting(Mixture):
    def load_weights(self, weights):
        super().load_weights(list(weights))


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """start(make_model, tensors) checks a load, and tells how many tensors came from the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)
    folders = (tmp_path / str(number) for number in range(100))

    def run(make_model, tensors, circumstances="", **settings):
        expected, model = make_model(), make_model()
        expected.load_weights(sorted(tensors.items()))
        file = write_safetensors(next(folders), tensors) / "model.safetensors"
        files = Files([Part(str(file), file.name)], suit_engine=True, are_sorted=True)
        reader = Reader("an engine", settings, logging.getLogger())
        with reader.feeding(model, Seat(None, -1, lambda: circumstances)):
            model.load_weights(
                reader.weights(files, are_the_models=True, is_unused=None, read_as_usual=None)
            )
        assert torch.equal(model.held, expected.held)
        return loads_in(caplog.text)[-1].from_cache

    return run


def test_a_second_start_takes_other_weights_to_the_same_places(start):
    assert [start(Mixture, stored(seed)) for seed in range(3)] == [0, SPARED, SPARED]
    assert start(Mixture, stored(0), cache=False) == 0


@pytest.mark.parametrize(
    "kind",
    [Remembering, NotingOne, Counting, UsingGlobals, Computing, Filling, Overwriting, Collecting],
)
def test_a_loader_that_does_more_than_copy_gets_every_tensor_again(kind, start):
    assert [start(kind, stored(seed)) for seed in range(2)] == [0, 0]


def test_notes_are_for_one_model_mesh_and_header(start):
    start(Mixture, stored(0))
    assert start(lambda: Mixture(column=3), stored(0)) == 0
    assert start(Mixture, stored(0), circumstances="another rank") == 0
    assert start(Mixture, stored(0) | {"layers.1.experts.57.u": torch.randn(4, 7)}) == 0
    assert start(Mixture, stored(0)) == SPARED


def test_a_stored_map_of_experts_is_followed(start):
    order = torch.arange(EXPERTS)
    start(Mixture, stored(0))
    order[[57, 58]] = order[[58, 57]]
    assert [start(Mixture, stored(0, order)) for _ in range(3)] == [0, 0, SPARED]


def test_a_loader_that_has_changed_behind_the_key_is_noticed(start, monkeypatch):
    start(Mixture, stored(0))
    monkeypatch.setattr(Mixture, "load_expert", lambda _, held, i, w: held[i].copy_(w[:, 3:].t()))
    assert start(Mixture, stored(0)) == 0


def test_a_damaged_file_is_replaced(start, tmp_path):
    start(Mixture, stored(0))
    [file] = (tmp_path / "cache" / "tpload" / "recordings").iterdir()
    file.write_bytes(file.read_bytes().replace(b"[4,3]", b"[4,2]"))
    assert [start(Mixture, stored(0)) for _ in range(2)] == [0, SPARED]


def test_a_cache_that_cannot_be_written_is_a_warning(start, tmp_path, caplog):
    (tmp_path / "cache").write_text("")
    assert start(Mixture, stored(0)) == 0
    assert "cannot be cached" in caplog.text


def test_only_a_first_start_reads_ahead_while_it_records(start, monkeypatch):
    read, sendfile, has_read = [], prefetch.os.sendfile, threading.Event()

    def spy(*arguments):
        read.append(sendfile(*arguments))
        has_read.set()

    class Waiting(Mixture):
        def load_expert(self, held, expert, w):
            super().load_expert(held, expert, w)
            if expert == 99 and type(w) is not torch.Tensor:
                assert has_read.wait(60)

    monkeypatch.setattr(prefetch.os, "sendfile", spy)
    start(Waiting, stored(0))
    assert len(read) == 1
    assert read[0] > sum(each.nbytes for each in stored(0).values())
    assert start(Waiting, stored(0)) > 0
    assert len(read) == 1
