"""Which elements of stored tensors make up a tensor, and how rearranging it changes that."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Dims: TypeAlias = tuple[int, ...]

MOST_EXCERPTS = 1 << 16
MOST_CUTS_IN_A_ROW = 8
"""Each excerpt is a read of its own, which also passes over the rest of its rows."""


class NotBoxesError(Exception):
    """The result is no selection of stored elements, or too fine a one to read as such."""


class Excerpt(NamedTuple):
    """As in src/checkpoint/assembly.h; `at` and `shape` are its box."""

    source: int
    first: Dims
    at: Dims
    shape: Dims
    axes: Dims
    steps: Dims

    def part(self, axis: int, taken: range, at: int) -> Excerpt:
        """Those of its own indices along an axis, moved to `at`."""
        first, along = self.first, self.axes[axis]
        if taken.start:
            first = _with(first, along, first[along] + taken.start * self.steps[axis])
        return Excerpt(
            self.source,
            first,
            _with(self.at, axis, at),
            _with(self.shape, axis, len(taken)),
            self.axes,
            _with(self.steps, axis, self.steps[axis] * taken.step),
        )

    def slabs(self, axis: int) -> Iterator[Excerpt]:
        for index in range(self.shape[axis]):
            yield self.part(axis, range(index, index + 1), self.at[axis] + index)

    def with_axes(
        self, begin: int, end: int, at: Dims, shape: Dims, axes: Dims, steps: Dims
    ) -> Excerpt:
        """With these axes in the place of those from `begin` up to `end`."""
        return Excerpt(
            self.source,
            self.first,
            self.at[:begin] + at + self.at[end:],
            self.shape[:begin] + shape + self.shape[end:],
            self.axes[:begin] + axes + self.axes[end:],
            self.steps[:begin] + steps + self.steps[end:],
        )


def _with(dims: Dims, axis: int, value: int) -> Dims:
    return (*dims[:axis], value, *dims[axis + 1 :])


def whole(source: int, shape: Dims) -> Excerpt:
    zeros, axes, ones = _identity(len(shape))
    return Excerpt(source, zeros, zeros, shape, axes, ones)


@functools.cache
def _identity(ndim: int) -> tuple[Dims, Dims, Dims]:
    return (0,) * ndim, tuple(range(ndim)), (1,) * ndim


def sliced(excerpts: Iterable[Excerpt], axis: int, kept: range) -> list[Excerpt]:
    parts = []
    for each in excerpts:
        begin = each.at[axis]
        before, through = (
            len(range(kept.start, min(edge, kept.stop), kept.step))
            for edge in (begin, begin + each.shape[axis])
        )
        if inside := kept[before:through]:
            own = range(inside.start - begin, inside.stop - begin, inside.step)
            parts.append(each.part(axis, own, before))
    return parts


def permuted(excerpts: Iterable[Excerpt], order: Sequence[int]) -> list[Excerpt]:
    return [
        Excerpt(each.source, each.first, *(tuple(dims[i] for i in order) for dims in each[2:]))
        for each in excerpts
    ]


def shifted(excerpts: list[Excerpt], axis: int, distance: int) -> list[Excerpt]:
    if distance == 0:
        return excerpts
    return [
        Excerpt(source, first, _with(at, axis, at[axis] + distance), shape, axes, steps)
        for source, first, at, shape, axes, steps in excerpts
    ]


def on_new_axis(excerpts: Iterable[Excerpt], axis: int, index: int) -> list[Excerpt]:
    return [each.with_axes(axis, axis, (index,), (1,), (-1,), (1,)) for each in excerpts]


def reshaped(excerpts: list[Excerpt], old: Dims, new: Dims) -> list[Excerpt]:
    if 0 in old:
        raise NotBoxesError("it reshapes an empty tensor")
    for axis in reversed(range(len(old))):
        if old[axis] == 1:
            excerpts = [each.with_axes(axis, axis + 1, (), (), (), ()) for each in excerpts]
    left = [length for length in old if length != 1]
    for axis, length in enumerate(new):
        if length == 1:
            excerpts = on_new_axis(excerpts, axis, 0)
            continue
        have = left.pop(0)
        while have % length:
            excerpts = _limited(part for e in excerpts for part in _merge(e, axis, left[0]))
            have *= left.pop(0)
        if have > length:
            left.insert(0, have // length)
            excerpts = [part for each in excerpts for part in _split(each, axis, left[0])]
    return excerpts


def _merge(excerpt: Excerpt, axis: int, row: int) -> Iterator[Excerpt]:
    """Makes one of an axis and the next, whose length is `row`."""
    inner = axis + 1
    runs_on = (
        excerpt.shape[inner] == row
        and excerpt.axes[axis] == excerpt.axes[inner]
        and excerpt.steps[axis] == excerpt.steps[inner] * row
    )
    for part in [excerpt] if runs_on else excerpt.slabs(axis):
        at, length = part.at[axis] * row + part.at[inner], part.shape[axis] * part.shape[inner]
        yield part.with_axes(
            axis, inner + 1, (at,), (length,), (part.axes[inner],), (part.steps[inner],)
        )


def _split(excerpt: Excerpt, axis: int, row: int) -> Iterator[Excerpt]:
    """Makes two of an axis. The excerpt may end one row, fill some, and begin another."""
    begin = excerpt.at[axis]
    end = begin + excerpt.shape[axis]
    first_edge = min(-(-begin // row) * row, end)
    last_edge = max(end // row * row, first_edge)
    along, step = excerpt.axes[axis], excerpt.steps[axis]
    for start, stop in ((begin, first_edge), (first_edge, last_edge), (last_edge, end)):
        if stop > start:
            shape = (max((stop - start) // row, 1), min(stop - start, row))
            yield excerpt.part(axis, range(start - begin, stop - begin), 0).with_axes(
                axis, axis + 1, divmod(start, row), shape, (along, along), (step * row, step)
            )


def _limited(excerpts: Iterable[Excerpt]) -> list[Excerpt]:
    kept = []
    for each in excerpts:
        kept.append(each)
        if len(kept) > MOST_EXCERPTS:
            raise NotBoxesError("it would take too many reads")
    return kept


def readable(excerpts: list[Excerpt], source_shapes: Sequence[Dims]) -> list[Excerpt]:
    """The same elements, with no two axes of an excerpt along one of its source's."""
    simple = _limited(part for each in excerpts for part in _one_axis_each(each))
    cuts = Counter(each.source for each in simple if _cuts_rows(each, source_shapes[each.source]))
    if max(cuts.values(), default=0) > MOST_CUTS_IN_A_ROW:
        raise NotBoxesError("it cuts the stored rows too finely")
    return simple


def _one_axis_each(excerpt: Excerpt) -> Iterator[Excerpt]:
    axes = excerpt.axes
    if len(set(axes)) == len(axes):
        yield excerpt
        return
    axes = tuple(along if n > 1 else -1 for along, n in zip(axes, excerpt.shape, strict=True))
    shared = [axis for axis, along in enumerate(axes) if along >= 0 and axes.count(along) > 1]
    if not shared:
        yield excerpt._replace(axes=axes)
        return
    for slab in excerpt.slabs(max(shared, key=excerpt.steps.__getitem__)):
        yield from _one_axis_each(slab)


def _cuts_rows(excerpt: Excerpt, source_shape: Dims) -> bool:
    last = len(source_shape) - 1
    length = excerpt.shape[excerpt.axes.index(last)] if last in excerpt.axes else 1
    return last > 0 and length < source_shape[last] and math.prod(excerpt.shape) > length
