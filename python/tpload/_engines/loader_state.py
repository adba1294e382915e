"""Tells whether a loader's Python code has remembered anything of the tensors that it was given."""

from __future__ import annotations

import functools
import gc
import logging
import operator
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Sized
from typing import Any

import torch

# Code and the interpreter's own bookkeeping, through which everything would be reachable.
OPAQUE = (
    type,
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.BuiltinFunctionType,
    logging.Logger,
    type(functools.cache(id)),
)
CONTAINERS = (dict, list, set, tuple, bytearray)


def frames_of_callers() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class LoaderState:
    """The variables of the calls that are waiting for a tensor, and all that they lead to.

    That includes the model, its parameters' attributes, and the globals of all their code.
    """

    def __init__(self, outer_frames: Collection[types.FrameType], expert: int) -> None:
        """`expert` is the number of the one that the loader has just finished."""
        self._outer_frames, self._expert = outer_frames, expert
        self._variables = self._read_variables()
        roots = [each for _, variables in self._variables for each in variables.values()]
        found: dict[int, Any] = {}
        namespaces = _reach(roots, found)
        _reach(namespaces + [frame.f_globals for frame, _ in self._variables], found)
        self._objects = list(found.values())
        self._contents = gc.get_referents(*self._objects)

    def is_unchanged(self, expert: int) -> bool:
        contents, variables = gc.get_referents(*self._objects), self._read_variables()
        if len(contents) != len(self._contents) or len(variables) != len(self._variables):
            return False
        return all(map(operator.is_, contents, self._contents)) and all(
            frame is same
            and now.keys() == then.keys()
            and all(self._is_alike(then[name], now[name], expert) for name in now)
            for (frame, now), (same, then) in zip(variables, self._variables, strict=True)
        )

    def _is_alike(self, then: Any, now: Any, expert: int) -> bool:
        """A variable may hold the tensor at hand or a part of its name, but no count or tally."""
        if then is now:
            return True
        if type(then) in (int, float) and type(now) in (int, float):
            return then == now or (then, now) == (self._expert, expert)
        if isinstance(then, CONTAINERS) and isinstance(now, Sized):
            return len(then) == len(now)
        return True

    def _read_variables(self) -> list[tuple[types.FrameType, dict[str, Any]]]:
        return [
            (frame, dict(frame.f_locals))
            for frame in frames_of_callers()
            if frame not in self._outer_frames and not _is_ours(frame.f_globals.get("__name__"))
        ]


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.startswith("tpload.")


@functools.cache
def _is_followed(kind: type) -> bool:
    """An iterator moves on by its nature. What it has counted shows in a variable."""
    return not (issubclass(kind, OPAQUE) or hasattr(kind, "__next__") or _is_ours(kind.__module__))


def _reach(roots: Iterable[Any], found: dict[int, Any]) -> list[dict[str, Any]]:
    """Adds to `found`. Gives the globals of the functions and layers that it has met."""
    level, namespaces = list(roots), []
    kinds: set[type] = set()
    while level:
        # The collector tracks neither numbers and texts, nor a dict that holds only such.
        new = {id(each): each for each in level if type(each) is dict or gc.is_tracked(each)}
        level, followed = [], []
        for key in new.keys() - found.keys():
            each = new[key]
            if type(each) is types.FunctionType:
                if not _is_ours(each.__module__):
                    level += each.__closure__ or ()
                    namespaces.append(each.__globals__)
            elif _is_followed(type(each)):  # type: ignore[arg-type]
                found[key] = each
                followed.append(each)
        kinds.update(map(type, followed))
        level += gc.get_referents(*followed)
    layers = [kind for kind in kinds if issubclass(kind, torch.nn.Module)]
    modules = (sys.modules.get(kind.__module__) for kind in layers)
    return namespaces + [vars(each) for each in modules if each is not None]
