"""Connects the ranks of a torch.distributed group, whatever its backend.

No operation is ever started on the group itself, so a failed load leaves it as it was. Letters go
through its store, and weights in host memory over gloo connections of our own.
"""

from __future__ import annotations

import contextlib
import re
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from tpload._attempt import Attempt
from tpload._errors import Error
from tpload._turns import Turns

GIVE_UP_SECONDS = 2
POLL_SECONDS = 0.002
LETTER_PART_BYTES = 4 << 20  # A TCPStore takes values of up to 8 MiB.
LETTER_HEAD = struct.Struct("<II")  # The sender, and the number of further parts.

Messages = list[tuple[int, memoryview]]


class Connection(NamedTuple):
    name: bytes
    """The same on all the ranks that made it together."""
    timeout: timedelta
    backend: Any


Kept = list[Connection]
"""One at most."""

# What outlasts a call, for each group.
_GROUPS: WeakKeyDictionary[dist.ProcessGroup, tuple[Turns, Attempt, Kept]] = WeakKeyDictionary()
_GROUPS_LOCK = threading.Lock()


def drop_connections() -> None:
    with _GROUPS_LOCK:
        for _, _, kept in _GROUPS.values():
            kept.clear()


def _own_connection(store: Any) -> Any:
    try:
        return store.clone()
    except RuntimeError:  # A store of the caller's own making may have no such method.
        return store


class GroupLink:
    """For one call, which has the group's turn until `close`.

    Each rank has a numbered queue of letters in the store.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank = group.rank()
        self.size = group.size()
        self._group_store = group.get_group_store()
        with _GROUPS_LOCK:
            if group not in _GROUPS:
                _GROUPS[group] = Turns(), Attempt(self._group_store, self.rank, self.size), []
            self.turns, self._attempt, kept = _GROUPS[group]
        self._unsent: list[tuple[int, bytes]] = []  # Until the attempt's name is known.
        self._letters_read = 0
        self.gloo = Gloo(self.rank, self.size, timeout, kept)
        self._store: Any = None
        self._call = self.turns.begin(timeout)

    def post(self, peer: int, letter: bytes) -> None:
        if not self._is_open():
            self._unsent.append((peer, letter))
            return
        key = f"{peer}/{self._store.add(f'{peer}/count', 1)}"
        starts = range(LETTER_PART_BYTES, len(letter), LETTER_PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{key}/{part}", letter[start : start + LETTER_PART_BYTES])
        self._store.set(key, LETTER_HEAD.pack(self.rank, len(starts)) + letter[:LETTER_PART_BYTES])

    def poll(self) -> tuple[int, bytes] | None:
        self._attempt.advance()
        key = f"{self.rank}/{self._letters_read + 1}"
        if not self._is_open() or not self._store.check([key]):
            return None
        self._letters_read += 1
        first = self._take(key)
        sender, more = LETTER_HEAD.unpack_from(first)
        self._attempt.hear(sender)
        rest = [self._take(f"{key}/{part}") for part in range(more)]
        return sender, b"".join([first[LETTER_HEAD.size :], *rest])

    def close(self) -> bool:
        try:
            self.gloo.close()
            return self._is_open() and self._leave()
        finally:
            self.turns.end()

    def _is_open(self) -> bool:
        if self._store is None and self._attempt.name is not None:
            self._store = PrefixStore(self._attempt.prefix(self._call), self._group_store)
            self.gloo.store = self._store
            while self._unsent:
                self.post(*self._unsent.pop(0))
        return self._store is not None

    def _leave(self) -> bool:
        """Rank 0 leaves last, since the store may live in its process."""
        if self.rank != 0:
            self._store.add("closed", 1)
            return True
        deadline = time.monotonic() + GIVE_UP_SECONDS
        while self._store.add("closed", 0) < self.size - 1:
            if time.monotonic() > deadline:
                return False
            self._attempt.advance()
            time.sleep(POLL_SECONDS)
        self._attempt.sweep(self._call)
        return True

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value


class Gloo:
    """Gloo can only be waited for, never polled, so a thread runs the exchanges one by one."""

    def __init__(self, rank: int, size: int, timeout: float, kept: Kept) -> None:
        self.store: Any = None  # The call's own, which is known before any weights move.
        self.stays = False
        """Whether to keep the connections for the next call."""
        self._kept = kept
        self._rank = rank
        self._size = size
        # Long enough that the job notices a stall first, since it can say who is missing.
        self._timeout = timedelta(seconds=min(2 * timeout + 10, 1e6))
        self._thread = ThreadPoolExecutor(1, "tpload-gloo")
        self._abandoned = threading.Event()
        self._connected: Future[Connection] | None = None
        self._fault = ""

    def connect(self) -> None:
        if self._connected is None:
            self._connected = self._thread.submit(self._meet)

    def exchange(self, sends: Messages, receives: Messages) -> Future[None]:
        return self._thread.submit(self._exchange, sends, receives)

    def abandon(self) -> bool:
        """Whether no buffer will be touched any more."""
        self._abandoned.set()
        connected = self._connected
        if connected is None or not connected.done() or connected.exception() is not None:
            return True
        # A wait that times out is the one way to make gloo close its connections.
        never_sent = 1
        for peer in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                byte = torch.empty(1, dtype=torch.uint8, device="cpu")
                connected.result().backend.recv([byte], peer, never_sent).wait(
                    timedelta(milliseconds=1)
                )
        return self._wait_until_idle()

    def close(self) -> None:
        # A rank that had nothing to exchange may still be connecting, and the others with it.
        stays = self.stays and not self._abandoned.is_set()
        self._abandoned.set()
        connected = self._connected
        if connected and self._wait_until_idle() and stays and connected.exception() is None:
            self._kept[:] = [connected.result()]
        self._thread.shutdown(wait=False)
        self._connected = None

    def _wait_until_idle(self) -> bool:
        return not wait([self._thread.submit(lambda: None)], GIVE_UP_SECONDS).not_done

    def _meet(self) -> Connection:
        """Connecting blocks, so no rank starts until all are sure to: the first verdict holds."""
        kept = self._kept.pop() if self._kept and self.stays else None
        name = kept.name if kept and kept.timeout == self._timeout else None
        if name is None or self.store.compare_set("gloo/kept", "", name) != name:
            self.store.compare_set("gloo/new", "", uuid.uuid4().hex)
        if self.store.add("gloo/ready", 1) == self._size:
            self.store.compare_set("gloo/verdict", "", "go")
        while not self.store.check(["gloo/verdict"]):
            if self._abandoned.wait(POLL_SECONDS):
                self.store.compare_set("gloo/verdict", "", "stop")
        if self.store.get("gloo/verdict") != b"go":
            raise RuntimeError("another rank gave up before gloo was connected")
        if kept and not self.store.check(["gloo/new"]):
            return kept
        # While gloo waits in a TCPStore, nobody else gets to use that connection to it.
        store = PrefixStore("gloo", _own_connection(self.store))
        backend = dist.ProcessGroupGloo(store, self._rank, self._size, self._timeout)
        return Connection(self.store.get("gloo/new"), self._timeout, backend)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        if self._abandoned.is_set() or self._connected is None:
            return
        gloo = self._connected.result().backend
        # A peer would take a later message for the failed one, and gloo aborts if it is longer.
        if self._fault:
            raise Error(self._fault)
        works = []
        for start, messages in ((gloo.recv, receives), (gloo.send, sends)):
            for peer, buffer in messages:
                with self._talking_to(peer):
                    tensor = torch.frombuffer(buffer, dtype=torch.uint8)
                    works.append((peer, start([tensor], peer, 0)))
        for peer, work in works:
            with self._talking_to(peer):
                work.wait()

    @contextlib.contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        """Gloo's own errors name no rank, and have a source line before and advice after them."""
        try:
            yield
        except RuntimeError as error:
            cause = re.sub(r"^\[.*?\] ", "", str(error)).partition(". ")[0]
            self._fault = (
                f"the connection with rank {peer} failed: {cause}; "
                "check that every rank is alive and can reach the others"
            )
            raise Error(self._fault) from error
