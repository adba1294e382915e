"""Copies from stored tensors that a loader has asked for, and that are still to be made."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from tpload._dtensor import Region
from tpload._excerpts import Dims, Excerpt, NotBoxesError
from tpload._slots import Slot

Axes: TypeAlias = tuple[tuple[int, int], ...]
"""Each axis's stride in bytes and its length, the widest stride first."""


class Footprint(NamedTuple):
    """The bytes that a tensor's elements take."""

    address: int
    axes: Axes
    reach: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Footprint:
        width = tensor.element_size()
        strides = (stride * width for stride in tensor.stride())
        pairs = [*zip(strides, tensor.shape, strict=True), (1, width)]
        axes = tuple(sorted((pair for pair in pairs if pair[1] > 1), reverse=True))
        return Footprint(tensor.data_ptr(), axes, _reach(axes))

    def may_meet(self, other: Footprint) -> bool:
        return _may_meet(self.axes, other.axes, other.address - self.address)

    def repeats_itself(self) -> bool:
        return any(stride < _reach(self.axes[i + 1 :]) for i, (stride, _) in enumerate(self.axes))


def _reach(axes: Axes) -> int:
    return 1 + sum(stride * (length - 1) for stride, length in axes)


def _may_meet(a: Axes, b: Axes, distance: int) -> bool:
    """`b` starts `distance` bytes after `a`. Two sets of columns of the same rows do not meet."""
    if distance >= _reach(a) or -distance >= _reach(b):
        return False
    if not a and not b:
        return True
    row = max(a[:1] + b[:1])[0]
    a, b = (axes[1:] if axes and axes[0][0] == row else axes for axes in (a, b))
    if max(_reach(a), _reach(b)) > row:
        return True
    return _may_meet(a, b, distance % row) or _may_meet(a, b, distance % row - row)


class Write(NamedTuple):
    target: torch.Tensor
    """Keeps the memory alive."""
    base: int
    """Where its storage starts."""
    footprint: Footprint
    size: int
    slots: list[tuple[int, Slot]]
    """Each with the number of its stored tensor."""


class Box(NamedTuple):
    """The part of a target that an excerpt fills, seen as a box of the stored tensor.

    Ranks that want boxes of the same stored tensor share its reads.
    """

    source: int
    offset: int
    """In bytes, from the target's first element."""
    shape: Dims
    strides: Dims
    region: Region | None

    @staticmethod
    def of(excerpt: Excerpt, whole: Dims, target: torch.Tensor) -> Box:
        shape, strides = [1] * len(whole), [1] * len(whole)
        steps = target.stride()
        for axis in sorted(range(len(steps)), key=excerpt.steps.__getitem__):
            along, length = excerpt.axes[axis], excerpt.shape[axis]
            if length == 1:
                continue
            if shape[along] == 1:
                strides[along] = steps[axis]
            if (excerpt.steps[axis], steps[axis]) != (shape[along], shape[along] * strides[along]):
                raise NotBoxesError("it takes elements that are not next to each other")
            shape[along] *= length
        offset = sum(at * step for at, step in zip(excerpt.at, steps, strict=True))
        runs = [[range(first, first + n)] for first, n in zip(excerpt.first, shape, strict=True)]
        region = None if tuple(shape) == whole else Region(whole, runs)
        offset *= target.element_size()
        return Box(excerpt.source, offset, tuple(shape), tuple(strides), region)


class _Allocation:
    """The writes into one storage, by address. A layer's experts make thousands."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self._addresses: list[int] = []
        self._longest = 0

    def add(self, write: Write) -> None:
        address = write.footprint.address
        same = slice(
            bisect.bisect_left(self._addresses, address), bisect.bisect(self._addresses, address)
        )
        self.writes[same], self._addresses[same] = [write], [address]
        self._longest = max(self._longest, write.footprint.reach)

    def meeting(self, footprint: Footprint) -> list[Write]:
        begin = bisect.bisect(self._addresses, footprint.address - self._longest)
        end = bisect.bisect_left(self._addresses, footprint.address + footprint.reach)
        if begin == end:
            return []
        return [each for each in self.writes[begin:end] if each.footprint.may_meet(footprint)]


class Writes:
    """No two of them overlap, so they can be made in any order."""

    def __init__(self) -> None:
        self._allocations: dict[int, _Allocation] = {}

    def add(self, write: Write) -> None:
        """It replaces one of the same footprint, and must meet no other."""
        if write.base not in self._allocations:
            self._allocations[write.base] = _Allocation()
        self._allocations[write.base].add(write)

    def meeting(self, base: int, footprint: Footprint) -> list[Write]:
        allocation = self._allocations.get(base)
        return allocation.meeting(footprint) if allocation else []

    def are_due_in(self, base: int) -> bool:
        return base in self._allocations

    def take_in(self, base: int) -> Sequence[Write]:
        return self._allocations.pop(base).writes

    def take_all(self) -> Sequence[Write]:
        allocations, self._allocations = self._allocations, {}
        return [write for each in allocations.values() for write in each.writes]


def base_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_plain_memory(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
    )
