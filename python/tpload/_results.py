"""What the calls give back."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

    from tpload._native import Origin


class Progress(NamedTuple):
    phase: str
    bytes_done: int
    """Of the whole job."""
    bytes_total: int


class Weights(Mapping[str, "torch.Tensor"]):
    """One rank's tensors by name. Each is contiguous and owns its memory; tied names share one.

    `report` is what `tpload load --report` writes. `device_map` is for accelerate's
    `dispatch_model`; the tensors that it puts on "disk" are not in this mapping.
    """

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        report: dict[str, Any],
        device_map: dict[str, int | str],
        origin: Origin,
    ) -> None:
        self._tensors = tensors
        self._origin = origin
        self.report = report
        self.device_map = device_map

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            near = difflib.get_close_matches(str(name), self._tensors, n=1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise KeyError(f"this rank holds no tensor {name!r}{hint}")
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<tpload.Weights: {len(self)} tensors>"


@dataclass(frozen=True)
class Filled:
    """How a `load_into` went. The lists cover all ranks, and are empty unless `strict=False`."""

    report: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    device_map: dict[str, int | str] | None = None
    """For accelerate's `dispatch_model`, if a device map or budgets were given."""
