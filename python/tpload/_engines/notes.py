"""Keeps what a recording has found for the next start, under a key of all that led to it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tpload import _native
from tpload._engines.supply import Entry
from tpload._engines.writes import is_plain_memory

MOST_FILES = 256
MOST_ELEMENTS_OF_A_MAP = 1 << 16
PLAIN = (bool, int, float, str, type(None), torch.dtype)
# Engines set such variables anew at each start.
OF_ONE_START = re.compile(r"_(ID|IP|PORT|PORTS|HOST|ADDR|PID|NAME|PATH|DIR|KEY|TOKEN)$")


def environment(prefix: str) -> list[tuple[str, str]]:
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(prefix) and not OF_ONE_START.search(name)
    )


class Notebook:
    """For one load of one model on one rank."""

    def __init__(self, model: torch.nn.Module, circumstances: Callable[[], object]) -> None:
        self._model, self._circumstances = model, circumstances
        self._file: Path | None = None
        self._places: list[tuple[str, dict[str, Any], str]] = []

    def tensors(self) -> dict[str, Any]:
        """The model's, as they are now. Only after `open`."""
        return {
            name: each
            for name, holder, key in self._places
            if is_plain_memory(each := holder.get(key))
        }

    def open(self, entries: Sequence[Entry]) -> Any:
        """What `write` was given for the same key, or None. A damaged file counts as none."""
        self._places = [
            (f"{prefix}.{name}", holder, name)
            for prefix, module in self._model.named_modules()
            for holder in (module._parameters, module._buffers)
            for name in holder
        ]
        key = hashlib.sha256()
        versions = (_native.VERSION, torch.__version__, self._circumstances())
        for part in (versions, *_described(self._model)):
            key.update(repr(part).encode())
        kinds: dict[object, int] = {}
        numbers = [kinds.setdefault(each.stored[2:], len(kinds)) for each in entries]
        key.update(json.dumps([[each.name for each in entries], numbers, repr(kinds)]).encode())
        self._file = _folder() / key.hexdigest()
        try:
            checksum, _, text = self._file.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(text):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._file)
        return json.loads(text)

    def write(self, notes: Any) -> None:
        """Raises OSError. Replicas may write the same file at once."""
        assert self._file is not None
        folder, text = self._file.parent, json.dumps(notes, separators=(",", ":")).encode()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(_checksum(text) + b"\n" + text)
        Path(draft.name).replace(self._file)
        with contextlib.suppress(FileNotFoundError):
            by_age = sorted(folder.iterdir(), key=lambda each: each.stat().st_mtime)
            for old in by_age[:-MOST_FILES]:
                old.unlink()

    def discard(self) -> None:
        assert self._file is not None
        with contextlib.suppress(OSError):
            self._file.unlink()


def _folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "tpload", "recordings")


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


def _described(model: torch.nn.Module) -> Iterator[object]:
    """Its modules' settings, tensors and maps of experts, and the files of their code and ours."""
    kinds: set[type] = set()
    for name, module in model.named_modules():
        kinds.add(type(module))
        members = vars(module) | module._parameters | module._buffers
        yield name, type(module).__qualname__, _settings(members)
        for key, each in members.items():
            if isinstance(each, torch.Tensor):
                yield key, _layout(each), _settings(vars(each))
    modules = {base.__module__ for kind in kinds for base in kind.__mro__}
    files = {getattr(sys.modules.get(each), "__file__", None) for each in modules}
    for file in sorted({*map(Path, filter(None, files)), *Path(__file__).parent.glob("*.py")}):
        with contextlib.suppress(OSError):
            yield hashlib.sha256(file.read_bytes()).digest()


def _settings(members: dict[str, Any]) -> list[tuple[str, object]]:
    return [
        (key, each)
        for key, each in members.items()
        if isinstance(each, PLAIN)
        or (type(each) in (list, tuple) and all(isinstance(item, PLAIN) for item in each))
    ]


def _layout(tensor: torch.Tensor) -> object:
    if not is_plain_memory(tensor):
        return tensor.dtype, tuple(tensor.shape)
    # A parameter has no values yet.
    is_map = (
        tensor.dtype in (torch.int32, torch.int64)
        and not isinstance(tensor, torch.nn.Parameter)
        and tensor.numel() <= MOST_ELEMENTS_OF_A_MAP
    )
    place = tensor.device.type, tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), place, is_map and tensor.tolist()
