"""The stored tensors of one load, and the reading of them, as boxes or whole."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tpload._engines.files import Part
from tpload._engines.rounds import Rounds, Source
from tpload._engines.writes import Write
from tpload._slots import Slot, Stored, describe

NUMBERS = re.compile(r"\d+")
MOST_BYTES_OF_A_MAP = 1 << 20


class Entry(NamedTuple):
    name: str
    """As the loader gets it."""
    source: Source
    stored: Stored
    part: Part | None

    @property
    def kind(self) -> str:
        """A loader treats all layers and all experts alike."""
        return NUMBERS.sub("", self.stored.name)

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape) * self.stored.dtype.itemsize


class Supply:
    """A tensor goes by its place in `entries`, which is the order in which the loader gets them."""

    def __init__(self, rounds: Rounds, ahead_bytes: int) -> None:
        self.entries: list[Entry] = []
        self.ready: dict[int, torch.Tensor] = {}
        """Read whole before the loader has asked."""
        self.is_awaited: Callable[[int], bool] = lambda number: True
        """Whether the loader may still ask for a tensor's values."""
        self.direct_bytes = 0
        self.whole_bytes = 0
        self.integers_read = hashlib.sha256()
        """Small tensors of them that the loader has seen. One might say where experts go."""
        self.lock = threading.RLock()
        self.rounds = rounds
        self._ahead_bytes = ahead_bytes
        self._computed_kinds: set[str] = set()
        self._failure: BaseException | None = None

    def whole(self, number: int, *, of_any_kind: bool = False) -> torch.Tensor:
        """Later ones of the kinds that were needed whole come with it, to save rounds."""
        with self._reading():
            if number not in self.ready:
                self._computed_kinds.add(self.entries[number].kind)
                later = self._later_than(number, of_any_kind)
                self._fill([], self._within_budget(later, self.entries[number].size, [number]))
            tensor = self.ready.pop(number)
            self.whole_bytes += tensor.nbytes
            self._note_integers(tensor)
            return tensor

    def write(self, writes: Sequence[Write], touched: Sequence[Write] = ()) -> None:
        """The loader is about to use what `touched` writes, and will do so with their like."""
        numbers = [number for each in touched for number, _ in each.slots]
        self._computed_kinds.update(self.entries[number].kind for number in numbers)
        with self._reading():
            later = self._later_than(max(numbers), False) if numbers else ()
            self._fill(writes, self._within_budget(later, 0, []))
            self.direct_bytes += sum(each.size for each in writes)
            for each in writes if touched else ():
                self._note_integers(each.target)

    def require_no_failure(self) -> None:
        """A loader may have caught it."""
        if self._failure is not None:
            raise self._failure

    def _note_integers(self, tensor: torch.Tensor) -> None:
        if not tensor.is_floating_point() and 0 < tensor.nbytes <= MOST_BYTES_OF_A_MAP:
            own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            self.integers_read.update(ctypes.string_at(own.data_ptr(), own.nbytes))

    def _later_than(self, number: int, of_any_kind: bool) -> Iterator[int]:
        for later in range(number + 1, len(self.entries)):
            is_likely = of_any_kind or self.entries[later].kind in self._computed_kinds
            if is_likely and later not in self.ready and self.is_awaited(later):
                yield later

    def _within_budget(self, numbers: Iterable[int], used: int, chosen: list[int]) -> list[int]:
        self.ready = {n: tensor for n, tensor in self.ready.items() if self.is_awaited(n)}
        used += sum(tensor.nbytes for tensor in self.ready.values())
        for number in numbers:
            used += self.entries[number].size
            if used > self._ahead_bytes:
                break
            chosen.append(number)
        return chosen

    def _fill(self, writes: Sequence[Write], wholes: list[int]) -> None:
        slots = [each for write in writes for each in write.slots]
        made = {}
        for number in wholes:
            stored = self.entries[number].stored
            made[number] = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            slots.append((number, describe(stored.name, made[number])))
        by_source: dict[int, tuple[Source, list[Slot]]] = {}
        for number, slot in sorted(slots, key=lambda each: each[0]):
            source = self.entries[number].source
            by_source.setdefault(id(source), (source, []))[1].append(slot)
        for source, its_slots in by_source.values():
            self.rounds.fill(source, its_slots)
        self.ready |= made

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self.lock, unobserved():
            self.require_no_failure()
            try:
                yield
            except BaseException as failure:
                self._failure = failure
                raise


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own use of torch from the recording."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
