"""The machine's limit: moving a checkpoint's bytes, with no slicing, casting or checking."""

import contextlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import torch

from ranks import Rank
from workloads import Job

PIECE = 8 << 20
THREADS_FOR_A_DISK = 8


def read_share(job: Job, rank: Rank) -> mmap.mmap:
    """From the page cache, or straight from a cold disk, into fresh huge pages."""
    cold = job.workload.cold
    descriptors = [
        os.open(path, os.O_RDONLY | (os.O_DIRECT if cold else 0)) for path in job.files()
    ]
    pieces = [
        (descriptor, offset, min(PIECE, size - offset))
        for descriptor in descriptors
        for size in [os.fstat(descriptor).st_size]
        for offset in range(0, size, PIECE)
    ][rank.index :: rank.count]
    # A whole number of huge pages gets an aligned address.
    memory = mmap.mmap(-1, max(len(pieces), 1) * PIECE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)

    def read(index: int) -> None:
        descriptor, offset, size = pieces[index]
        if os.preadv(descriptor, [memoryview(memory)[index * PIECE :][:PIECE]], offset) != size:
            raise RuntimeError(f"a short read at byte {offset}")

    with ThreadPoolExecutor(THREADS_FOR_A_DISK if cold else rank.cores()) as threads:
        list(threads.map(read, range(len(pieces))))
    return memory


class PinnedCopy:
    """As many bytes as a rank holds, from pinned memory to its GPU. Both are allocated first."""

    def __init__(self, job: Job, rank: Rank) -> None:
        share = job.workload.model.tensor_bytes() // rank.count
        self._source = torch.zeros(8 * PIECE, dtype=torch.uint8, pin_memory=True)
        self._target = torch.empty(share, dtype=torch.uint8, device=rank.device)

    def __call__(self) -> None:
        for part in self._target.split(len(self._source)):
            part.copy_(self._source[: len(part)], non_blocking=True)
