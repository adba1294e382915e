"""Gives every contender equally ready memory.

A virtual machine may hand freed memory back to its host within seconds, and touching it again is
then ten times slower, so whoever starts soonest after the previous run would win. A side process
therefore holds touched memory, and frees it at the moment the checkpoint is first opened.
"""

import contextlib
import ctypes
import mmap
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

IN_OPEN = 0x20


@contextlib.contextmanager
def primed(checkpoint: Path, size: int) -> Iterator[None]:
    command = [sys.executable, __file__, str(checkpoint), str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            if holder.stdout is None or not holder.stdout.readline():
                raise RuntimeError(f"could not prime {size} bytes of memory")
            yield
        finally:
            holder.kill()


def hold_until_opened(checkpoint: Path, size: int) -> None:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:: mmap.PAGESIZE] = b"\1" * len(range(0, size, mmap.PAGESIZE))

    libc = ctypes.CDLL(None, use_errno=True)
    events = libc.inotify_init()
    if events < 0 or libc.inotify_add_watch(events, os.fsencode(checkpoint), IN_OPEN) < 0:
        raise OSError(ctypes.get_errno(), f"cannot watch {checkpoint}")
    print("ready", flush=True)
    os.read(events, 4096)
    memory.close()


if __name__ == "__main__":
    hold_until_opened(Path(sys.argv[1]), int(sys.argv[2]))
