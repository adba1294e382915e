"""Passes torch's tensors to the extension, and takes its memory as tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from tpload import _native
from tpload._dtensor import Region, local_part, region_of
from tpload._errors import RequestError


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


class Recipient(NamedTuple):
    slots: list[Slot]
    strict: bool
    base_prefix: str
    ignores: Callable[[str], bool]
    allocate: Callable[[int, str, int], int]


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


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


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
