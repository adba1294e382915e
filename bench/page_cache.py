"""Puts a checkpoint into the page cache, or takes it out."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np


def warm(checkpoint: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in checkpoint.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(checkpoint: Path) -> None:
    for path in checkpoint.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def cache_state(checkpoint: Path, cold: bool) -> Iterator[Callable[[], None]]:
    """Yields what to call before each run."""
    if cold:
        yield lambda: evict(checkpoint)
        return
    # Some machines evict idle pages within seconds. If locking is not allowed, we read them again.
    warm(checkpoint)
    with contextlib.ExitStack() as mappings:
        locked = all(_lock(path, mappings) for path in checkpoint.iterdir())
        yield lambda: None if locked else warm(checkpoint)


def _lock(path: Path, mappings: contextlib.ExitStack) -> bool:
    with path.open("rb") as file:
        mapping = mappings.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    code: int = ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)))
    return code == 0
