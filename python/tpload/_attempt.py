"""Keeps a group's keys apart from those that earlier processes left in its store.

Under torchrun the store outlives ranks that are restarted, and nothing in the environment numbers
the attempts alike on all nodes. So rank 0 makes up a name. Until it has heard from every rank, it
keeps writing that name with a rising count, and the others trust a name only once they have seen
it rewritten: a dead rank's stands still.
"""

from __future__ import annotations

import itertools
import uuid
from typing import Any

ROOT = "tpload/"
BEACON = ROOT + "attempt"


class Attempt:
    """One rank's knowledge, which lasts as long as the group."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self.name = uuid.uuid4().hex if rank == 0 else None
        self._unheard = set(range(1, size)) if rank == 0 else set()
        self._count = itertools.count()
        self._first_seen: bytes | None = None

    def advance(self) -> None:
        """Call it often while waiting for other ranks."""
        if self._unheard:
            self._store.set(BEACON, f"{self.name} {next(self._count)}")
        elif self.name is None:
            seen = self._store.get(BEACON) if self._store.check([BEACON]) else b""
            if self._first_seen is None:
                self._first_seen = seen
            elif seen != self._first_seen:
                self.name = seen.split()[0].decode()

    def hear(self, rank: int) -> None:
        self._unheard.discard(rank)

    def prefix(self, call: int) -> str:
        return f"{ROOT}{self.name}/{call}"

    def sweep(self, call: int) -> None:
        """Once all ranks have ended `call`: removes the keys of all but the calls after it."""
        for key in self._store.list_keys():
            if not key.startswith(ROOT) or key == BEACON:
                continue
            name, _, rest = key.removeprefix(ROOT).partition("/")
            if name != self.name or int(rest.partition("/")[0]) <= call:
                self._store.delete_key(key)
