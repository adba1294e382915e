"""Runs the pipeline whenever some rank's loader needs bytes.

The ranks' loaders need them at different points, and not equally often. So before each round all
say what they want, and a rank that wants nothing more keeps joining until none does.
"""

from __future__ import annotations

import enum
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from tpload._errors import Error
from tpload._job import run_job
from tpload._options import to_settings
from tpload._results import Progress
from tpload._slots import Assembly, Listing, Recipient, Slot, Stored, stored_in


class Source(NamedTuple):
    path: str
    options: dict[str, Any]
    converts: bool = True
    """Whether to give it Hugging Face's layout, if it has another."""
    label: str = ""
    """Ranks read together what they label alike: nodes' paths may differ, or ranks' files."""


class Contents(NamedTuple):
    tensors: list[Stored]
    is_as_held: bool


class Idle(enum.Enum):
    PAUSED = enum.auto()
    DONE = enum.auto()


Wish: TypeAlias = Source | Idle | str
"""A text says why the rank has failed."""


class Rounds:
    def __init__(
        self,
        group: dist.ProcessGroup | None,
        gpu: int,
        on_progress: Callable[[Progress], object] | None,
    ) -> None:
        """With no group, this rank loads alone. `gpu` is -1 for host memory."""
        self._group = group or dist.ProcessGroup(HashStore(), 0, 1)
        self._gpu = gpu
        self._on_progress = on_progress
        self._own: dict[str, Source] = {}
        self._places: dict[str, int] = {}
        self.place = self._group.rank(), self._group.size()
        self.is_over = False
        self.bytes_read = 0
        """By all the ranks."""
        self.warnings: dict[str, None] = {}

    def contents(self, source: Source) -> Contents:
        listing, is_as_held = self._run(source, [])
        return Contents(stored_in(listing), is_as_held)

    def fill(self, source: Source, slots: list[Slot]) -> None:
        self._run(source, slots)

    def pause(self) -> None:
        """Returns once no rank wants bytes, so that none waits for us while we wait for it."""
        while self._take_turn(Idle.PAUSED) is None:
            pass

    def finish(self) -> None:
        while self._take_turn(Idle.DONE) is not Idle.DONE:
            pass
        self.is_over = True

    def give_up(self, cause: BaseException) -> None:
        """Tells the other ranks, unless they know."""
        if not self.is_over:
            self.is_over = True
            self._gather(f"rank {self._group.rank()} could not load its weights: {cause}")

    def _run(self, source: Source, slots: list[Slot]) -> tuple[Listing, bool]:
        if self.is_over:
            raise Error(f"{source.path} is asked for after the load has ended; load it again")
        self._own[source.label] = source
        while (turn := self._agree(source)) is not source:
            assert isinstance(turn, Source)
            self._round(turn, [])
        return self._round(source, slots)

    def _take_turn(self, state: Idle) -> Idle | None:
        """Joins a round and gives None, or tells whether all are done."""
        turn = self._agree(state)
        if isinstance(turn, Idle):
            return turn
        self._round(turn, [])
        return None

    def _agree(self, wish: Wish) -> Source | Idle:
        """The earliest source that a rank wants, in this rank's own spelling if it has one."""
        wishes = self._gather(wish)
        for each in wishes:
            if isinstance(each, str):
                self.is_over = True
                raise Error(each)
        wanted = [each for each in wishes if isinstance(each, Source)]
        if not wanted:
            return Idle.PAUSED if Idle.PAUSED in wishes else Idle.DONE
        turn = min(wanted, key=lambda each: self._places.get(each.label, len(self._places)))
        self._places.setdefault(turn.label, len(self._places))
        return self._own.get(turn.label, turn)

    def _gather(self, own: Wish) -> Sequence[Wish]:
        wishes = [own] * self._group.size()
        if len(wishes) > 1:
            dist.all_gather_object(wishes, own, self._group)
        return wishes

    def _round(self, source: Source, slots: list[Slot]) -> tuple[Listing, bool]:
        listed: list[tuple[Listing, bool]] = []

        def adapt(listing: Listing, is_as_held: bool) -> tuple[list[Assembly], list[Slot]]:
            listed.append((listing, is_as_held))
            return [], slots

        # It only names the device, which must be of one kind on all ranks, whatever they want.
        anchor = Slot("", str(torch.uint8), (0,), None, None, destination=self._gpu)
        self._supply(source, recipient_of([anchor], adapt, source.converts))
        return listed[0]

    def _supply(self, source: Source, recipient: Recipient) -> None:
        report = run_job(
            lambda job: json.loads(
                job.fill(os.fsencode(source.path), to_settings(source.options), recipient).report
            ),
            self._group,
            source.options.get("timeout"),
            self._on_progress,
        )
        self._count(report)

    def _count(self, report: dict[str, Any]) -> None:
        self.bytes_read += report["bytes_read"]
        self.warnings |= dict.fromkeys(report["warnings"])


def recipient_of(slots: list[Slot], adapt: Any, adapts_alone: bool) -> Recipient:
    """An engine's tensors have their memory, and what it leaves unread is its own affair."""
    return Recipient(slots, True, "", lambda name: True, _never_allocate, adapt, adapts_alone)


def _never_allocate(slot: int, dtype: str, gpu: int) -> int:
    raise Error("an engine's tensor has no memory; report this as a bug")
