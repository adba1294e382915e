"""Feeds a checkpoint to an engine's own `load_weights`, on all the ranks of a group."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType

import torch
from torch.distributed import ProcessGroup

from tpload._collector import collector_paused
from tpload._engines.files import Part
from tpload._engines.loader_state import frames_of_callers
from tpload._engines.notes import Notebook
from tpload._engines.prefetch import Prefetcher
from tpload._engines.recorder import Recorder
from tpload._engines.rounds import Rounds, Source
from tpload._engines.shortcut import FEWEST_TENSORS, Shortcut
from tpload._engines.supply import Entry, Supply, unobserved
from tpload._errors import Error, RequestError
from tpload._results import Progress
from tpload._slots import Stored


class Feed:
    """Within `running`, the engine's loader iterates over `weights`."""

    def __init__(
        self,
        group: ProcessGroup | None,
        gpu: int,
        ahead_bytes: int,
        *,
        records: bool,
        notebook: Notebook | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        rounds: Rounds | None = None,
    ) -> None:
        """Unless it `records`, every tensor is handed over whole. A transfer brings `rounds`."""
        self.rounds = rounds or Rounds(group, gpu, on_progress)
        self.supply = Supply(self.rounds, ahead_bytes)
        self.records = records
        self.turns = itertools.count()
        """Numbers the places that the loader reads from, which all ranks take in one order."""
        self._recorder = Recorder(self.supply) if records else None
        self._notebook = notebook
        self._shortcut: Shortcut | None = None
        self._outer_frames: set[FrameType] = set()
        self._began_at = time.perf_counter()

    @property
    def spared(self) -> int:
        """How many tensors were placed by an earlier start's notes."""
        return self._shortcut.spared if self._shortcut else 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Collective. On leaving it, every copy has been made."""
        self._outer_frames.update(frames_of_callers())
        try:
            with self._recorder.watching() if self._recorder else contextlib.nullcontext():
                yield
            self.supply.require_no_failure()
            self.rounds.finish()
        except BaseException as cause:
            self.rounds.give_up(cause)
            if self._shortcut and isinstance(cause, Exception) and not isinstance(cause, Error):
                self._keep(self._shortcut.distrust)
            raise
        finally:
            self._outer_frames.clear()
        if self._shortcut:
            self._keep(self._shortcut.conclude)

    def open(self, source: Source, part: Part | None = None) -> dict[str, Entry]:
        """By the names that transformers would save them under."""
        with unobserved(), collector_paused():
            tensors, is_as_held = self.rounds.contents(source)
            if is_as_held and source.converts and "layout" not in source.options:
                # A training run may hold its experts stacked. An unknown model has no layouts.
                with contextlib.suppress(RequestError):
                    options = source.options | {"layout": "hf"}
                    saved = source._replace(options=options, label=f"{source.label} as hf")
                    tensors, source = self.rounds.contents(saved).tensors, saved

        def name_of(stored: Stored) -> str:
            return stored.other_names[-1] if is_as_held and stored.other_names else stored.name

        return {(name := name_of(each)): Entry(name, source, each, part) for each in tensors}

    def weights(
        self, entries: Sequence[Entry], prefix: str = ""
    ) -> Iterator[tuple[str, torch.Tensor]]:
        recorder, supply = self._recorder, self.supply
        numbers: Iterable[int] = range(len(supply.entries), len(supply.entries) + len(entries))
        is_first, is_long = not supply.entries, len(entries) >= FEWEST_TENSORS
        supply.entries += entries
        if recorder is None:
            for number in numbers:
                yield prefix + supply.entries[number].name, supply.whole(number, of_any_kind=True)
            return
        if is_first and is_long and self._notebook:
            self._shortcut = Shortcut(self._notebook, recorder, supply, self._outer_frames)
            numbers, is_long = self._shortcut.numbers(), not self._shortcut.has_notes
        with self._prefetching(is_long) as prefetch:
            for number in numbers:
                yield prefix + supply.entries[number].name, recorder.offer(number)
                if recorder.has_copied_newest:
                    prefetch(supply.entries[number])
        recorder.catch_up()  # What follows may be native code, which we cannot watch.

    def summary(self) -> str:
        direct, whole = self.supply.direct_bytes, self.supply.whole_bytes
        return (
            f"tpload read {self.rounds.bytes_read:,} bytes in "
            f"{time.perf_counter() - self._began_at:.2f} s; this rank took {direct + whole:,}, "
            f"of which {whole / max(direct + whole, 1):.2%} fell back to whole tensors"
            + (f"; {self.spared:,} tensors were placed from the cache" if self.spared else "")
        )

    @contextlib.contextmanager
    def _prefetching(self, is_worth_it: bool) -> Iterator[Callable[[Entry], None]]:
        """Of the files from which this rank copies, so that a stage leaves out the others'."""
        if not is_worth_it:
            yield lambda entry: None
            return
        prefetcher, newest = Prefetcher(*self.rounds.place), None

        def prefetch(entry: Entry) -> None:
            nonlocal newest
            part = entry.part
            if part and part.label and (home := (part.path, part.homes.get(entry.name))) != newest:
                newest = home
                if entry.source.options.get("io") != "direct" and not entry.source.converts:
                    prefetcher.want(part.file_of(entry.name))

        try:
            yield prefetch
        finally:
            prefetcher.stop()

    def _keep(self, write_notes: Callable[[], None]) -> None:
        try:
            write_notes()
        except OSError as error:
            text = (
                f'the recording cannot be cached ({error}); set XDG_CACHE_HOME, or "cache": false'
            )
            self.rounds.warnings[text] = None
