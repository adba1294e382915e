"""Reads files into the page cache while a long recording keeps the disk idle."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from pathlib import Path

CHUNK_BYTES = 32 << 20


class Prefetcher:
    """The ranks of a group take turns at a file's chunks. Errors are left for the real reads."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._wanted: set[Path] = set()
        self._queue: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="tpload-prefetch", daemon=True)
        self._thread.start()

    def want(self, file: Path) -> None:
        if file not in self._wanted:
            self._wanted.add(file)
            self._queue.put(file)

    def stop(self) -> None:
        self._is_stopped = True
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        # Any more might push out the first files before the load gets to them.
        room = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        while (file := self._queue.get()) is not None:
            with contextlib.suppress(OSError):
                if file.is_file() and (room := room - file.stat().st_size) >= 0:
                    self._read(file)

    def _read(self, file: Path) -> None:
        with file.open("rb") as source, Path(os.devnull).open("wb") as nowhere:
            size = os.fstat(source.fileno()).st_size
            for at in range(self._rank * CHUNK_BYTES, size, self._ranks * CHUNK_BYTES):
                if self._is_stopped:
                    return
                os.sendfile(nowhere.fileno(), source.fileno(), at, CHUNK_BYTES)  # Copies nothing.
