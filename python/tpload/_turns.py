"""One call at a time on a group.

Ranks pair their calls by their order, which threads do not keep. So calls that overlap on any rank
both fail, on all ranks: the first may already be paired with the counterpart of the second.
"""

from __future__ import annotations

import threading

from tpload._errors import RequestError

OVERLAP = (
    "two calls overlap on the same ranks, which could mix them up; "
    "make one after the other, or give each thread a group of its own"
)


class Turns:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._guard = threading.Lock()
        self._calls = 0
        self._overlaps: dict[int, bool] = {}  # By the threads that have the turn or await it.

    def begin(self, timeout: float) -> int:
        """Waits for the turn, so that an overlap can be told to the others. Numbers the call."""
        thread = threading.get_ident()
        with self._guard:
            if thread in self._overlaps:
                raise RequestError(OVERLAP)
            self._overlaps = dict.fromkeys([*self._overlaps, thread], bool(self._overlaps))
        has_turn = self._turn.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
        with self._guard:
            self._calls += 1
            if has_turn:
                return self._calls
            del self._overlaps[thread]
        raise RequestError(OVERLAP)

    def require_no_overlap(self) -> None:
        with self._guard:
            if self._overlaps[threading.get_ident()]:
                raise RequestError(OVERLAP)

    def end(self) -> None:
        with self._guard:
            del self._overlaps[threading.get_ident()]
        self._turn.release()
