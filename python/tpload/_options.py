"""Turns keyword arguments into the options of the command line."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from tpload import _native

if TYPE_CHECKING:
    import torch

StrPath: TypeAlias = str | os.PathLike[str]
Settings: TypeAlias = list[tuple[str, bytes]]


class Options(TypedDict, total=False):
    """Each is the command's option of the same name. None stands for the default."""

    tp: int | None
    pp: int | None
    dp: int | None
    expert_parallel: bool | None
    uneven: bool | None

    dtype: torch.dtype | str | None
    keep_fp32: str | Sequence[str] | None
    keep_stored: str | Sequence[str] | None
    dtype_of: Mapping[str, torch.dtype | str] | None
    promote_trainable: str | Sequence[str] | None
    allow_overflow: bool | None

    model: StrPath | None
    layout: str | None
    overlay: StrPath | Sequence[StrPath] | None
    adapter: StrPath | Sequence[StrPath] | None
    adapters: StrPath | Sequence[StrPath] | None
    """Another name for `adapter`."""

    device_map: StrPath | Mapping[str, int | str] | None
    max_memory: str | Mapping[Any, int | str] | None
    reserve: int | str | None
    no_split: str | Sequence[str] | None
    offload_dir: StrPath | None

    device: torch.device | str | None
    gpu: int | None
    exchange: Literal["auto", "always", "never"] | None
    staging: int | str | None
    timeout: float | None
    io: Literal["auto", "cached", "direct", "buffered"] | None
    threads: int | None
    verify: bool | None
    trace: StrPath | None


def to_settings(options: Mapping[str, object]) -> Settings:
    return [
        (name, os.fsencode(text))
        for keyword, value in options.items()
        for name, text in _spell(keyword, value)
    ]


def _spell(keyword: str, value: object) -> Iterator[tuple[str, str]]:
    name = "adapter" if keyword == "adapters" else keyword.replace("_", "-")
    if name not in _native.REPEATABLE:
        known = [option.replace("-", "_") for option in _native.REPEATABLE]
        hints = [f"; did you mean {near!r}?" for near in difflib.get_close_matches(keyword, known)]
        raise TypeError(f"there is no option {keyword!r}{hints[0] if hints else ''}")
    if value is None:
        return
    if keyword == "device":
        kind, colon, index = _text(keyword, value).partition(":")
        yield name, kind
        if colon and kind == "cuda":
            yield "gpu", index
    elif keyword == "device_map" and isinstance(value, Mapping):
        yield name, json.dumps(dict(value), default=str)
    elif keyword in ("dtype_of", "max_memory") and isinstance(value, Mapping):
        yield from ((name, f"{key}={_text(keyword, item)}") for key, item in value.items())
    elif _native.REPEATABLE[name] and isinstance(value, list | tuple | set):
        items = sorted(value) if isinstance(value, set) else value
        yield from ((name, _text(keyword, item)) for item in items)
    else:
        yield name, _text(keyword, value)


def _text(keyword: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    is_torch_name = type(value).__module__ == "torch" and type(value).__name__ != "Tensor"
    if isinstance(value, str | int | float) or is_torch_name:
        return str(value)
    raise TypeError(f"the option {keyword!r} cannot be a {type(value).__name__}")
