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
THREADS_FOR_A_GPUS_DISK = 32
"""As many bytes in flight as tpload's default staging holds."""

Piece = tuple[int, int, int]
"""A descriptor, an offset and a size."""


def _pieces(job: Job, rank: Rank) -> list[Piece]:
    flags = os.O_RDONLY | (os.O_DIRECT if job.workload.cold else 0)
    return [
        (descriptor, offset, min(PIECE, size - offset))
        for descriptor in [os.open(path, flags) for path in job.files()]
        for size in [os.fstat(descriptor).st_size]
        for offset in range(0, size, PIECE)
    ][rank.index :: rank.count]


def _huge_pages(pieces: int) -> mmap.mmap:
    # A whole number of huge pages gets an aligned address.
    memory = mmap.mmap(-1, max(pieces, 1) * PIECE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _read(piece: Piece, memory: mmap.mmap, slot: int) -> None:
    descriptor, offset, size = piece
    if os.preadv(descriptor, [memoryview(memory)[slot * PIECE :][:PIECE]], offset) != size:
        raise RuntimeError(f"a short read at byte {offset}")


def read_share(job: Job, rank: Rank) -> mmap.mmap:
    """From the page cache, or straight from a cold disk, into fresh huge pages."""
    pieces = _pieces(job, rank)
    memory = _huge_pages(len(pieces))
    with ThreadPoolExecutor(THREADS_FOR_A_DISK if job.workload.cold else rank.cores()) as threads:
        list(threads.map(lambda slot: _read(pieces[slot], memory, slot), range(len(pieces))))
    return memory


class DiskRead:
    """The disk alone: direct reads of a rank's share into buffers that are touched and reused."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self._memory = _huge_pages(THREADS_FOR_A_GPUS_DISK)
        self._memory[:: mmap.PAGESIZE] = bytes(len(self._memory) // mmap.PAGESIZE)

    def __call__(self) -> None:
        pieces = iter(_pieces(self._job, self._rank))

        def read_until_done(slot: int) -> None:
            for piece in pieces:
                _read(piece, self._memory, slot)

        with ThreadPoolExecutor(THREADS_FOR_A_GPUS_DISK) as threads:
            list(threads.map(read_until_done, range(THREADS_FOR_A_GPUS_DISK)))


class PinnedCopy:
    """As many bytes as a rank holds, from pinned memory to its GPU. Both are allocated first."""

    def __init__(self, job: Job, rank: Rank) -> None:
        share = job.workload.model.tensor_bytes() // rank.count
        self._source = torch.zeros(8 * PIECE, dtype=torch.uint8, pin_memory=True)
        self._target = torch.empty(share, dtype=torch.uint8, device=rank.device)

    def __call__(self) -> None:
        for part in self._target.split(len(self._source)):
            part.copy_(self._source[: len(part)], non_blocking=True)
