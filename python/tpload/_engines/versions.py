"""Whether an engine is the one that a loader of ours was written for."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence

from tpload._errors import Error, LoadWarning


def require_interface(loader: type, interface: Mapping[str, Sequence[str]]) -> None:
    """`interface` has the members that we call or override, with the arguments that we rely on."""
    for name, needed in interface.items():
        present = inspect.signature(getattr(loader, name)).parameters
        if lacking := [each for each in needed if each not in present]:
            raise AttributeError(f"{loader.__name__}.{name} takes no {lacking[0]}")


def misfit(engine: str, version: str, tested: str, problem: Exception) -> Error:
    return Error(
        f"--load-format tpload does not fit the loader of {engine} {version} ({problem}); "
        f"use {engine} {tested}, or --load-format auto"
    )


def warn_if_untested(engine: str, version: str, tested: str) -> None:
    if version.split(".")[:2] != tested.split("."):
        text = f"--load-format tpload is tested with {engine} {tested}, and this is {version}"
        warnings.warn(text, LoadWarning, stacklevel=3)
