"""Runs one call on all its ranks, so that they succeed or fail together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from tpload import _native
from tpload._errors import Error
from tpload._results import Progress

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from tpload._group import GroupLink

Result = TypeVar("Result")


def run_job(
    work: Callable[[_native.Job], Result],
    group: ProcessGroup | None,
    timeout: object,
    on_progress: Callable[[Progress], object] | None,
    aftermath: str = "",
) -> Result:
    """Arguments are checked inside `work`, where the other ranks hear of a wrong one.

    The rank on which Python code raised gets that same exception back, and the others an Error.
    A transfer has an `aftermath` for its errors to end with, and keeps its connections.
    """
    results: list[Result] = []
    raised: list[BaseException] = []

    @contextlib.contextmanager
    def remembering() -> Iterator[None]:
        try:
            yield
        except BaseException as exception:
            raised.append(exception)
            raise

    def require_no_overlap() -> None:
        if link is not None:
            link.turns.require_no_overlap()

    @remembering()
    def tell_progress(phase: str, done: int, total: int) -> None:
        deliver_interrupts()
        require_no_overlap()
        if on_progress is not None:
            on_progress(Progress(phase, done, total))

    @remembering()
    def do_work(job: _native.Job) -> None:
        _follow_torch()
        results.append(work(job))
        require_no_overlap()

    seconds = _usable_timeout(timeout)
    with _deferred_interrupts() as deliver_interrupts:
        link, use_launcher = _connect(group, seconds)
        if link is not None:
            link.gloo.stays = bool(aftermath)
        try:
            _native.run(link, use_launcher, seconds, tell_progress, do_work, aftermath)
        except Error as error:
            if raised and not isinstance(raised[0], Error):
                if aftermath and hasattr(raised[0], "add_note"):
                    raised[0].add_note(str(error).rpartition("\n")[2])
                raise raised[0] from None
            raise
        finally:
            raised.clear()  # Their frames hold tensors, which should not await the collector.
    return results.pop()


def _usable_timeout(timeout: object) -> float:
    """A bad one is refused like any bad option, and the job needs a good one to get that far."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(str(timeout))) < math.inf:
            return seconds
    return _native.DEFAULT_TIMEOUT


def _connect(group: ProcessGroup | None, timeout: float) -> tuple[GroupLink | None, bool]:
    """The link to the group's other ranks, if any; and whether to ask the launcher instead."""
    import torch.distributed as dist

    if group is None and not (dist.is_available() and dist.is_initialized()):
        _end_mpi_at_exit()
        return None, True
    from tpload._group import GroupLink

    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that holds this rank, not {group!r}")
    return GroupLink(group, timeout) if group.size() > 1 else None, False


@functools.cache
def _end_mpi_at_exit() -> None:
    def end_mpi() -> None:
        # After an uncaught exception the others may never get here; the launcher then ends them.
        if not hasattr(sys, "last_value"):
            _native.end_mpi()

    atexit.register(end_mpi)


def _follow_torch() -> None:
    """One build serves every torch, so it is told how this one behaves."""
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise Error(f"tpload needs torch 2.11 or later, not torch {torch.__version__}; upgrade it")
    probe = torch.tensor(_native.FP64_ROUNDING_PROBE, dtype=torch.float64, device="cpu")
    _native.set_fp64_rounds_once(probe.half().item() > 1)
    if not torch.backends.cuda.is_built():
        _native.forgo_gpus()


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C back until the function that this gives is called.

    Raised just anywhere, it could cut a message to another rank in two.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    pending: list[tuple[int, FrameType | None]] = []

    def deliver() -> None:
        while pending:
            handler(*pending.pop())

    signal.signal(signal.SIGINT, lambda number, frame: pending.append((number, frame)))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()
