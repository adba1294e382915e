"""Tensors without values, which note where each element of a result was stored.

Any loader's own code can run on them. Whatever only selects and moves elements gives boxes, and
anything else raises NotBoxesError.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpload import _excerpts
from tpload._excerpts import Dims, Excerpt, NotBoxesError

aten = torch.ops.aten
META = torch.device("meta")


class Recorded(torch.Tensor):
    dims: Dims
    excerpts: list[Excerpt]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, dims: Dims, dtype: torch.dtype, excerpts: list[Excerpt]) -> Recorded:
        tensor: Recorded = torch.Tensor._make_wrapper_subclass(cls, dims, dtype=dtype, device=META)
        tensor.dims, tensor.excerpts = dims, excerpts
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.overloadpacket not in _RULES:
            raise NotBoxesError(f"it computes {operator.overloadpacket.__name__}")
        return _RULES[operator.overloadpacket](*args, **(kwargs or {}))


def stored_tensor(source: int, shape: Dims, dtype: torch.dtype) -> Recorded:
    """It counts as already cast to `dtype`."""
    return Recorded(shape, dtype, [_excerpts.whole(source, shape)])


def _same(tensor: Recorded, dtype: torch.dtype | None = None, **_: object) -> Recorded:
    if dtype not in (None, tensor.dtype):
        raise NotBoxesError("it casts in between")
    return Recorded(tensor.dims, tensor.dtype, tensor.excerpts)


def _view(tensor: Recorded, shape: Sequence[int] | torch.dtype) -> Recorded:
    if isinstance(shape, torch.dtype):
        return _same(tensor, shape)
    count = math.prod(tensor.dims)
    dims = tuple(count // -math.prod(shape) if length == -1 else length for length in shape)
    if math.prod(dims) != count:
        raise NotBoxesError(f"{tensor.dims} cannot be seen as {tuple(shape)}")
    return Recorded(dims, tensor.dtype, _excerpts.reshaped(tensor.excerpts, tensor.dims, dims))


def _squeeze(tensor: Recorded, axes: int | Sequence[int] | None = None) -> Recorded:
    every = range(tensor.ndim)
    chosen = every if axes is None else [axes] if isinstance(axes, int) else axes
    gone = {every[axis] for axis in chosen if tensor.dims[axis] == 1}
    return _view(tensor, [tensor.dims[axis] for axis in every if axis not in gone])


def _permute(tensor: Recorded, order: Sequence[int]) -> Recorded:
    dims = tuple(tensor.dims[axis] for axis in order)
    return Recorded(dims, tensor.dtype, _excerpts.permuted(tensor.excerpts, order))


def _transpose(tensor: Recorded, a: int = 0, b: int = -1) -> Recorded:
    order = list(range(tensor.ndim))
    order[a], order[b] = order[b], order[a]
    return _permute(tensor, order)


def _slice(
    tensor: Recorded, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Recorded:
    axis = range(tensor.ndim)[axis]
    kept = range(tensor.dims[axis])[start:end:step]
    dims = (*tensor.dims[:axis], len(kept), *tensor.dims[axis + 1 :])
    return Recorded(dims, tensor.dtype, _excerpts.sliced(tensor.excerpts, axis, kept))


def _select(tensor: Recorded, axis: int, index: int) -> Recorded:
    index = range(tensor.dims[axis])[index]
    return _squeeze(_slice(tensor, axis, index, index + 1), axis)


def _unbind(tensor: Recorded, axis: int = 0) -> list[Recorded]:
    return [_select(tensor, axis, index) for index in range(tensor.dims[axis])]


def _split(tensor: Recorded, sizes: int | Sequence[int], axis: int = 0) -> list[Recorded]:
    length = tensor.dims[axis]
    if isinstance(sizes, int):
        edges = [*range(0, length, sizes), length]
    else:
        edges = [0, *itertools.accumulate(sizes)]
    if edges[-1] != length:
        raise NotBoxesError(f"{sizes} do not add up to {length}")
    return [_slice(tensor, axis, start, end) for start, end in itertools.pairwise(edges)]


def _require_alike(tensors: Sequence[Recorded], shape_of: Callable[[Recorded], Dims]) -> None:
    if not all(isinstance(each, Recorded) for each in tensors):
        raise NotBoxesError("it adds values of its own")
    if len({(shape_of(each), each.dtype) for each in tensors}) > 1:
        raise NotBoxesError("its parts differ in shape or in dtype")


def _cat(tensors: Sequence[Recorded], axis: int = 0) -> Recorded:
    axis = range(tensors[0].ndim)[axis]
    _require_alike(tensors, lambda each: (each.ndim, *each.dims[:axis], *each.dims[axis + 1 :]))
    excerpts, length = [], 0
    for each in tensors:
        excerpts += _excerpts.shifted(each.excerpts, axis, length)
        length += each.dims[axis]
    dims = tensors[0].dims
    return Recorded((*dims[:axis], length, *dims[axis + 1 :]), tensors[0].dtype, excerpts)


def _stack(tensors: Sequence[Recorded], axis: int = 0) -> Recorded:
    axis = range(tensors[0].ndim + 1)[axis]
    _require_alike(tensors, lambda each: each.dims)
    excerpts = []
    for index, each in enumerate(tensors):
        excerpts += _excerpts.on_new_axis(each.excerpts, axis, index)
    dims = tensors[0].dims
    return Recorded((*dims[:axis], len(tensors), *dims[axis:]), tensors[0].dtype, excerpts)


# torch breaks the rest, such as chunk, narrow, reshape and indexing, down into these.
_RULES: dict[Any, Callable[..., Any]] = {
    aten._to_copy: _same,
    aten._unsafe_view: _view,
    aten.alias: _same,
    aten.cat: _cat,
    aten.clone: _same,
    aten.detach: _same,
    aten.permute: _permute,
    aten.select: _select,
    aten.slice: _slice,
    aten.split: _split,
    aten.split_with_sizes: _split,
    aten.squeeze: _squeeze,
    aten.stack: _stack,
    aten.t: _transpose,
    aten.transpose: _transpose,
    aten.unbind: _unbind,
    aten.unsqueeze: lambda tensor, axis: _stack([tensor], axis),
    aten.view: _view,
}
