"""Spares a loader the experts that an earlier start has shown it only to copy.

A mixture of experts has most of its tensors in stretches like `layers.3.experts.N.*`. A later start
still runs the loader, on all other tensors and on each stretch's first experts and its last. The
rest of a stretch is made from notes, provided that:

- at the earlier start, the loader did nothing with them but have each copied into the model, where
  no other copy was due, and its Python state was the same after them as before;
- now it does with the first experts just what it did then, and has read the same integers so far.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from tpload._dtensor import Region
from tpload._engines.loader_state import LoaderState
from tpload._engines.notes import Notebook
from tpload._engines.recorder import Recorder
from tpload._engines.supply import Supply, unobserved
from tpload._engines.writes import Footprint, Write, base_of
from tpload._slots import Slot, Storage

FEWEST_TENSORS = 1000
"""Recording fewer takes no time worth saving."""
FEWEST_EXPERTS = 8
NUMBERED = re.compile(r"(.*)\.(\d+)\.")


class Expert(NamedTuple):
    number: int
    tensors: range


class Run(NamedTuple):
    """Copies that follow one another in the memory of one of the model's tensors."""

    tensor: str
    begin: int
    end: int
    size: int
    slots: list[tuple[int, int, int]]
    """Each has the stored tensor's number, the offset in that memory, and a pattern's number."""


class Note(NamedTuple):
    """On a stretch. The tensors from `begin` are the samples, and those from `first` are spared."""

    begin: int
    first: int
    end: int
    samples: str
    runs: list[Run]


class Shortcut:
    def __init__(
        self,
        notebook: Notebook,
        recorder: Recorder,
        supply: Supply,
        outer_frames: Collection[FrameType],
    ) -> None:
        """The supply must hold one source's tensors, and no more."""
        self._notebook, self._recorder, self._supply = notebook, recorder, supply
        self._outer_frames = outer_frames
        self._count = len(supply.entries)
        with unobserved():
            self._earlier = notebook.open(supply.entries)
        self._learnt: list[Note] = []
        self._patterns: dict[tuple[Any, ...], int] = {}
        self.spared = 0

    @property
    def has_notes(self) -> bool:
        return bool(self._earlier and self._earlier["notes"])

    def numbers(self) -> Iterator[int]:
        """Of the tensors to offer. The loader is done with one when it asks for the next."""
        try:
            yield from self._learn() if self._earlier is None else self._recall()
        finally:
            self._recorder.journal = None

    def conclude(self) -> None:
        """After a load that has succeeded. Raises OSError."""
        if self._earlier is None:
            late = self._recorder.used_late
            kept = [each for each in self._learnt if late.isdisjoint(range(each.first, each.end))]
            self._notebook.write({"patterns": list(self._patterns), "notes": kept})

    def distrust(self) -> None:
        """The loader has failed, perhaps for want of those tensors. It gets all from now on."""
        if self.spared:
            self._notebook.write({"patterns": [], "notes": []})

    def _learn(self) -> Iterator[int]:
        done = 0
        for experts in _stretches([each.name for each in self._supply.entries]):
            yield from range(done, experts[0].tensors.start)
            done = experts[-1].tensors.start
            yield from self._learn_stretch(experts[:-1])  # A file may end within the last.
        yield from range(done, self._count)

    def _learn_stretch(self, experts: Sequence[Expert]) -> Iterator[int]:
        recorder = self._recorder
        journal = recorder.journal = []
        detours, state, first, sampled = recorder.detours, None, 0, 0
        for i, expert in enumerate(experts):
            had_copies = bool(journal)
            yield from expert.tensors
            # The first may be cut short by a file's start, and this rank's own may come late.
            is_last_sample = i == 1 or (i > 1 and bool(journal) and not had_copies)
            if is_last_sample and recorder.detours == detours:
                first, sampled = expert.tensors.stop, len(journal)
                state = LoaderState(self._outer_frames, expert.number)
        recorder.journal = None
        begin, end = experts[0].tensors.start, experts[-1].tensors.stop
        if state and recorder.detours == detours and state.is_unchanged(experts[-1].number):
            names = self._names_by_base()
            if all(each.base in names for each in journal):
                runs = self._runs(journal[sampled:], names)
                samples = self._digest(journal[:sampled], names)
                self._learnt.append(Note(begin, first, end, samples, runs))

    def _recall(self) -> Iterator[int]:
        recorder, done = self._recorder, 0
        patterns = [_unpacked(*each) for each in self._earlier["patterns"]]
        for note in itertools.starmap(Note, self._earlier["notes"]):
            yield from range(done, note.begin)
            journal = recorder.journal = []
            detours, done = recorder.detours, note.first
            yield from range(note.begin, note.first)
            recorder.journal = None
            samples = self._digest(journal, self._names_by_base())
            if recorder.detours != detours or samples != note.samples:
                self._notebook.discard()
                break
            with unobserved():
                tensors = self._notebook.tensors()
                for run in itertools.starmap(Run, note.runs):
                    recorder.recall(self._write_of(run, tensors[run.tensor], patterns))
            self.spared += note.end - note.first
            done = note.end
        yield from range(done, self._count)

    def _names_by_base(self) -> dict[int, str]:
        with unobserved():
            return {base_of(each): name for name, each in self._notebook.tensors().items()}

    def _digest(self, writes: Sequence[Write], names: dict[int, str]) -> str:
        described = [
            (names.get(write.base), number, _address(slot) - write.base, _packed(slot))
            for write in writes
            for number, slot in write.slots
        ]
        integers = self._supply.integers_read.digest()
        return hashlib.sha256(repr(described).encode() + integers).hexdigest()

    def _runs(self, writes: Sequence[Write], names: dict[int, str]) -> list[Run]:
        runs: list[Run] = []
        for write in sorted(writes, key=lambda each: (each.base, each.footprint.address)):
            name, begin = names[write.base], write.footprint.address - write.base
            if not runs or runs[-1].tensor != name or runs[-1].end < begin:
                runs.append(Run(name, begin, begin, 0, []))
            _, first, end, size, slots = runs[-1]
            end = max(end, begin + write.footprint.reach)
            runs[-1] = Run(name, first, end, size + write.size, slots)
            for number, slot in write.slots:
                pattern = self._patterns.setdefault(_packed(slot), len(self._patterns))
                slots.append((number, _address(slot) - write.base, pattern))
        return runs

    def _write_of(self, run: Run, tensor: torch.Tensor, patterns: Sequence[Any]) -> Write:
        base, gpu, entries = base_of(tensor), tensor.get_device(), self._supply.entries
        assert run.end <= tensor.untyped_storage().nbytes(), f"{run.tensor} has shrunk"
        slots = []
        for number, offset, pattern in run.slots:
            dtype, shape, strides, region = patterns[pattern]
            storage = Storage(base + offset, strides, gpu)
            slots.append((number, Slot(entries[number].stored.name, dtype, shape, storage, region)))
        reach = run.end - run.begin
        footprint = Footprint(base + run.begin, ((1, reach),), reach)
        return Write(tensor.detach(), base, footprint, run.size, slots)


def _stretches(names: Sequence[str]) -> Iterator[list[Expert]]:
    """Neighbours whose names agree up to their last numbers."""
    experts: list[Expert] = []
    stem, at = None, 0
    matches = (NUMBERED.match(name) for name in names)
    for key, group in itertools.groupby(matches, lambda each: each and each.groups()):
        tensors = range(at, at := at + len(list(group)))
        if not key or key[0] != stem:
            if len(experts) >= FEWEST_EXPERTS:
                yield experts
            stem, experts = key and key[0], []
        if key:
            experts.append(Expert(int(key[1]), tensors))
    if len(experts) >= FEWEST_EXPERTS:
        yield experts


def _address(slot: Slot) -> int:
    assert slot.storage is not None
    return slot.storage.address


def _packed(slot: Slot) -> tuple[Any, ...]:
    """What a slot shares with those of other experts."""
    assert slot.storage is not None
    region = slot.region and (slot.region.whole_shape, tuple(r[0].start for r in slot.region.runs))
    return slot.dtype, slot.shape, slot.storage.strides, region


def _unpacked(dtype: str, shape: list[int], strides: list[int], region: Any) -> Any:
    if region is not None:
        runs = [[range(first, first + n)] for first, n in zip(region[1], shape, strict=True)]
        region = Region(tuple(region[0]), runs)
    return dtype, tuple(shape), tuple(strides), region
