"""Passes torch's tensors to the extension, and takes its memory as tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack

from tpload import _native
from tpload._dtensor import Region, local_part, region_of
from tpload._errors import RequestError
from tpload._excerpts import Dims, Excerpt
from tpload._module import Member

HOST = -1
ON_DISK = -2

_CASTABLE_NAMES = {
    name: dtype
    for dtype, names in {
        torch.float16: ("fp16", "float16", "half"),
        torch.bfloat16: ("bf16", "bfloat16"),
        torch.float32: ("fp32", "float32", "float"),
        torch.float64: ("fp64", "float64", "double"),
    }.items()
    for name in names
}
CASTABLE = frozenset(_CASTABLE_NAMES.values())


class Storage(NamedTuple):
    address: int
    strides: tuple[int, ...]
    gpu: int


class Slot(NamedTuple):
    """As in src/pipeline/fitting/slot.h."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    storage: Storage | None
    region: Region | None
    tie: int | None = None
    keep_fp32: bool = False
    keep_fp32_strict: bool = False
    dtype_is_final: bool = False
    destination: int | None = None


class Stored(NamedTuple):
    """A tensor of the checkpoint. See src/pipeline/fitting/adapting.h."""

    name: str
    other_names: list[str]
    dtype: torch.dtype
    shape: Dims


Listing: TypeAlias = list[tuple[str, list[str], str, list[int]]]


class Assembly(NamedTuple):
    """As in src/checkpoint/assembly.h."""

    name: str
    shape: Dims
    excerpts: list[Excerpt]


class Recipient(NamedTuple):
    slots: list[Slot]
    strict: bool
    base_prefix: str
    ignores: Callable[[str], bool]
    allocate: Callable[[int, str, int], int]
    adapt: Callable[[Listing, bool], tuple[list[Assembly], list[Slot]]] | None
    adapts_alone: bool


def describe(name: str, tensor: torch.Tensor) -> Slot:
    local = local_part(tensor)
    wraps_others = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_plain = local.layout == torch.strided and not (local.is_conj() or local.is_neg())
    if wraps_others or not is_plain or torch.nn.parameter.is_lazy(local):
        raise RequestError(f"{name!r} must be a plain, dense tensor or a DTensor")
    if local.device.type not in ("cpu", "cuda", "meta"):
        raise RequestError(f"{name!r} is on {local.device}; only cpu, cuda and meta can be filled")
    storage = (
        None if local.is_meta else Storage(local.data_ptr(), local.stride(), local.get_device())
    )
    return Slot(name, str(local.dtype), tuple(local.shape), storage, region_of(name, tensor))


def number_ties(members: list[Member], slots: list[Slot], declared: dict[str, str]) -> list[int]:
    """Names share a number if they are one tensor, or if the model says that they should be."""
    numbers: dict[Hashable, int] = {}
    by_name: dict[str, int] = {}
    for member, slot in zip(members, slots, strict=True):
        has_memory = slot.storage is not None and local_part(member.tensor).numel() > 0
        identity = (slot.storage, slot.shape, slot.dtype) if has_memory else id(member.tensor)
        by_name[slot.name] = numbers.setdefault(identity, len(numbers))
    for target, source in declared.items():
        if target in by_name and source in by_name:
            old, new = by_name[target], by_name[source]
            by_name = {name: new if number == old else number for name, number in by_name.items()}
    return list(by_name.values())


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def stored_in(listing: Listing) -> list[Stored]:
    dtypes = functools.cache(dtype_named)
    return [
        Stored(name, others, dtypes(dtype), tuple(shape)) for name, others, dtype, shape in listing
    ]


def castable_named(option: object) -> torch.dtype | None:
    """None for "auto", and for anything that weights are not cast to."""
    return _CASTABLE_NAMES.get(str(option).removeprefix("torch."))


def is_cast_on_the_way(stored: torch.dtype, wanted: torch.dtype) -> bool:
    return stored == wanted or (stored in CASTABLE and wanted in CASTABLE)


def device_numbered(gpu: int) -> torch.device:
    return torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)


def take_tensors(loaded: _native.Loaded) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for names, dtype, shape, memory in loaded.take_tensors():
        if isinstance(memory, torch.Tensor):
            tensor = memory
        elif memory is None:
            tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
        else:
            tensor = from_dlpack(memory).view(dtype_named(dtype)).view(shape).detach()
        tensors |= dict.fromkeys(names, tensor)
    return tensors
