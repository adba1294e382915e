"""The machine's limit: a bare threaded copy from the page cache into fresh huge pages."""

import contextlib
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from contenders import Job, Run

PIECE = 8 << 20


@dataclass(frozen=True)
class BareCopy:
    name: str = "bare copy (the limit)"

    def load(self, job: Job, save: Path | None = None) -> Run:
        if save:
            raise ValueError("a bare copy has no slices to save")
        start = time.monotonic()
        with (job.checkpoint / "model.safetensors").open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A whole number of huge pages gets an aligned address.
            memory = mmap.mmap(-1, -(-size // PIECE) * PIECE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)

            def copy(offset: int) -> int:
                return os.preadv(file.fileno(), [memoryview(memory)[offset:][:PIECE]], offset)

            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
                copied = sum(threads.map(copy, range(0, size, PIECE)))
            seconds = time.monotonic() - start
        if copied != size:
            raise RuntimeError(f"copied {copied} of {size} bytes")
        return Run(seconds)
