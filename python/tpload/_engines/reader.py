"""What the engines' loaders share: their settings, and a model's `load_weights` on our tensors."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed import ProcessGroup

from tpload import _native
from tpload._engines.feed import Feed
from tpload._engines.files import Files
from tpload._engines.notes import Notebook
from tpload._engines.rounds import Rounds, Source
from tpload._engines.supply import Entry
from tpload._engines.writes import is_plain_memory
from tpload._errors import Error, RequestError
from tpload._options import to_settings

Weights: TypeAlias = Iterator[tuple[str, torch.Tensor]]

ABOUT_THE_MODEL = ("adapter", "adapters", "layout", "model", "overlay")
"""These are not for its secondary weights, or for a draft model with a checkpoint of its own."""


class Seat(NamedTuple):
    """Where a rank loads."""

    group: ProcessGroup | None
    gpu: int
    """-1 for host memory."""
    circumstances: Callable[[], object] | None
    """What may steer the engine's loader, besides the model's own attributes. None for a model that
    has been in use, whose load is not cached."""


class Reader:
    def __init__(self, engine: str, settings: Mapping[str, Any], logger: logging.Logger) -> None:
        options: dict[str, Any] = {"allow_overflow": True, **settings}
        self._engine, self._logger = engine, logger
        self._records, self._keeps_notes = (_take_flag(options, key) for key in ("record", "cache"))
        self._on_progress = options.pop("on_progress", None)
        path = options.pop("path", None)
        if not (path is None or (path and isinstance(path, str | os.PathLike))):
            raise RequestError(f"path must be a folder, a file or an address, not {path!r}")
        self.path = path and os.fspath(path)
        """Where the served model's weights are, if not under its name."""
        self._options = options
        self._staging = _native.staging_bytes(to_settings(options))
        self._feed: Feed | None = None

    @property
    def is_recording(self) -> bool:
        return self._feed is not None and self._feed.records

    @contextlib.contextmanager
    def feeding(
        self,
        model: Any,
        seat: Seat,
        rounds: Rounds | None = None,
        check: Callable[[Any], None] = lambda loaded: None,
    ) -> Iterator[None]:
        """Records just the model's `load_weights`, and not what its engine does around it.

        A transfer brings its own `rounds`. `check` sees the result while its ranks still listen.
        """
        original, was_own = model.load_weights, "load_weights" in vars(model)

        def load_weights(*args: Any, **kwargs: Any) -> Any:
            if self._feed is not None:  # It has called itself.
                return original(*args, **kwargs)
            # Parameters on the meta device get their memory, and are quantised, layer by layer.
            records = self._records and all(map(is_plain_memory, model.parameters()))
            circumstances = seat.circumstances if self._keeps_notes else None
            _prefer_huge_pages(model)
            self._feed = feed = Feed(
                seat.group,
                seat.gpu,
                self._staging,
                records=records,
                notebook=Notebook(model, circumstances) if circumstances else None,
                on_progress=self._on_progress,
                rounds=rounds,
            )
            try:
                with feed.running():
                    loaded = original(*args, **kwargs)
                    check(loaded)
            finally:
                self._feed = None
                if rounds is None:
                    _native.disconnect()  # The engine gives what is free now to its cache.
            self._log(feed)
            return loaded

        vars(load_weights).update(getattr(original, "__dict__", {}))  # vLLM marks its wrappers.
        model.load_weights = load_weights
        try:
            yield
        finally:
            if was_own:
                model.load_weights = original
            else:
                del model.load_weights

    def weights(
        self,
        files: Files,
        *,
        are_the_models: bool,
        is_unused: Callable[[str], bool] | None,
        read_as_usual: Callable[[], Weights],
        prefix: str = "",
    ) -> Weights:
        """`is_unused` gets a name without the prefix. `read_as_usual` adds the prefix itself."""
        # Engines also read weights outside a load, and then perhaps on this rank only.
        feed = self._feed or Feed(None, -1, self._staging, records=False)
        options = {
            key: each
            for key, each in self._options.items()
            if are_the_models or key not in ABOUT_THE_MODEL
        }
        is_plain = files.suit_engine and not any(map(options.get, (*ABOUT_THE_MODEL, "verify")))
        if is_plain:
            options["model"] = "none"  # The engine is the judge of names and shapes.
        try:
            entries = list(_entries(feed, files, options))
        except Error as error:
            if not is_plain or feed.rounds.is_over:
                raise
            self.warn_of_own_reader(files.parts[0].path, error)
            yield from read_as_usual()
            return
        if is_unused is not None:
            entries = [each for each in entries if not is_unused(each.name)]
        yield from feed.weights(entries, prefix)
        if feed is not self._feed:
            self._log(feed)

    def all_weights(self, source: Source) -> Weights:
        """Within `feeding`."""
        assert self._feed is not None
        yield from self._feed.weights(list(self._feed.open(source).values()))

    def warn_of_own_reader(self, path: str, cause: object) -> None:
        self._logger.warning("tpload leaves %s to %s's own reader: %s", path, self._engine, cause)

    def require_no_change(self, cause: str) -> None:
        """Before an engine's own reader takes over, which would ignore these."""
        for key in (*ABOUT_THE_MODEL, "verify"):
            if self._options.get(key):
                raise RequestError(f"{key} cannot be applied, since {cause}; leave it out")

    def _log(self, feed: Feed) -> None:
        for warning in feed.rounds.warnings:
            self._logger.warning("tpload: %s", warning)
        self._logger.info("%s", feed.summary())


def _entries(feed: Feed, files: Files, options: dict[str, Any]) -> Iterable[Entry]:
    if files.obstacle:
        raise RequestError(f"{files.parts[0].path}: {files.obstacle}")
    turn = next(feed.turns)
    firsts: dict[object, dict[str, Entry]] = {}
    for part in files.parts:
        source = Source(part.path, options, not files.suit_engine, f"{turn} {part.label}")
        opened = feed.open(source, part)
        first = firsts.setdefault(part.series or part.label, opened)
        if first is not opened and first.keys() == opened.keys():
            continue  # The set's first file has brought them all.
        names = part.in_order(list(opened)) if files.are_sorted else opened
        yield from map(opened.__getitem__, names)


def _prefer_huge_pages(model: torch.nn.Module) -> None:
    """As tpload does for memory of its own: most of a load on the host is spent in page faults."""
    for each in model.parameters():
        if is_plain_memory(each) and each.is_cpu:
            storage = each.untyped_storage()
            _native.prefer_huge_pages(storage.data_ptr(), storage.nbytes())


def _take_flag(options: dict[str, Any], key: str) -> bool:
    flag = options.pop(key, True)
    if not isinstance(flag, bool):
        raise RequestError(f"{key} must be true or false, not {flag!r}")
    return flag


def gpu_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.type == "cuda" else -1
