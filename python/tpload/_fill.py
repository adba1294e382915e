"""Loads into a module, or into a mapping of tensors."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from tpload import _native, _transformers
from tpload._dtensor import is_dtensor, local_part, with_local_part
from tpload._errors import RequestError
from tpload._module import Member, members_of
from tpload._options import to_settings
from tpload._results import Filled
from tpload._slots import Recipient, Slot, describe, device_numbered, dtype_named, take_tensors

CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class Filler:
    """Tensors on the meta device are replaced only by `commit`, once every rank has succeeded."""

    def __init__(self, target: object, strict: bool, options: Mapping[str, Any]) -> None:
        self._model, self._members = _open(target)
        self._options = dict(options)
        self._rebuilt = _transformers.rebuild_buffers(self._model)
        self._replacements = list(self._rebuilt)
        self._made: dict[int, torch.Tensor] = {}

        # accelerate's init_empty_weights leaves buffers on the host; they count as on meta too.
        parameters = list(self._model.parameters())
        self._is_hollow = bool(parameters) and all(each.is_meta for each in parameters)
        self._recipient = Recipient(
            self._describe(),
            bool(strict),
            _transformers.base_prefix(self._model),
            _transformers.leftovers(self._model),
        )

    def load(self, job: _native.Job, path: bytes) -> None:
        if self._options.get("device_map") is None and self._options.get("max_memory") is None:
            self._result = self._fill(job, path)
        else:
            self._result = self._load_mapped(job, path)

    def commit(self) -> Filled:
        for member, tensor in self._replacements:
            member.put(tensor)
        return self._result

    def _fill(self, job: _native.Job, path: bytes) -> Filled:
        self._follow_mesh()
        filled = job.fill(path, to_settings(self._options), self._recipient, self._allocate)
        successors = {
            index: self._members[index].successor(with_local_part(self._members[index].tensor, new))
            for index, new in self._made.items()
        }
        for member, leader in zip(self._members, filled.leaders, strict=True):
            if leader in successors:
                self._replacements.append((member, successors[leader]))
            elif leader is not None and not member.tensor.is_inference():
                torch.autograd.graph.increment_version(member.tensor)
        self._move_own_buffers()
        return Filled(json.loads(filled.report), filled.missing, filled.unexpected)

    def _load_mapped(self, job: _native.Job, path: bytes) -> Filled:
        """What goes to disk stays on meta, in the dtype to which accelerate will cast it."""
        if not self._is_hollow:
            raise RequestError("a device map needs a module that was built on the meta device")
        mapped = job.load_mapped(path, to_settings(self._options), self._recipient)
        tensors = take_tensors(mapped.loaded)
        successors: dict[str, torch.Tensor] = {}
        for member, source in zip(self._members, mapped.sources, strict=True):
            if source is None:
                continue
            name, dtype = source
            absent = torch.empty_like(member.tensor, dtype=dtype_named(dtype), device="meta")
            successor = successors.setdefault(name, member.successor(tensors.get(name, absent)))
            self._replacements.append((member, successor))
        report, device_map = json.loads(mapped.loaded.report), dict(mapped.loaded.device_map)
        return Filled(report, mapped.missing, mapped.unexpected, device_map)

    def _describe(self) -> list[Slot]:
        slots = [describe(member.name, member.tensor) for member in self._members]
        ties = _number_ties(self._members, slots, _transformers.declared_ties(self._model))
        dtypes = self._choose_dtypes()
        return [
            slot._replace(tie=tie, dtype=str(dtype), storage=None)
            if self._is_hollow or slot.storage is None
            else slot._replace(tie=tie)
            for slot, tie, dtype in zip(slots, ties, dtypes, strict=True)
        ]

    def _choose_dtypes(self) -> list[torch.dtype]:
        """For new tensors. `dtype=` replaces the dtype that most of the model has."""
        dtypes = [member.tensor.dtype for member in self._members]
        counts = Counter(dtype for dtype in dtypes if dtype in CASTABLE)
        if not counts:
            return dtypes
        built = counts.most_common(1)[0][0]
        wanted = _dtype_option(self._options.get("dtype")) or built
        self._options["dtype"] = wanted
        is_protected = _transformers.protection(self._model, wanted)
        return [
            dtype if dtype != built else torch.float32 if is_protected(member.name) else wanted
            for member, dtype in zip(self._members, dtypes, strict=True)
        ]

    def _follow_mesh(self) -> None:
        """A new DTensor belongs on its mesh's kind of device."""
        for member in self._members:
            if is_dtensor(member.tensor) and member.tensor.is_meta:
                kind = member.tensor.device_mesh.device_type
                self._options["device"] = kind
                self._options["gpu"] = torch.cuda.current_device() if kind == "cuda" else None
                return

    def _allocate(self, index: int, dtype: str, gpu: int) -> int:
        shape = self._recipient.slots[index].shape
        self._made[index] = torch.empty(
            shape, dtype=dtype_named(dtype), device=device_numbered(gpu)
        )
        return self._made[index].data_ptr()

    def _move_own_buffers(self) -> None:
        """Those that no checkpoint holds follow the other tensors to their device."""
        tensors = [*self._made.values(), *self._model.parameters()]
        device = next((each.device for each in tensors if not each.is_meta), None)
        kept = [
            (member, member.tensor)
            for member in members_of(self._model)
            if self._is_hollow and not member.is_persistent and not member.tensor.is_meta
        ]
        self._replacements += [(member, each.to(device)) for member, each in self._rebuilt + kept]


def _open(target: object) -> tuple[nn.Module, list[Member]]:
    if isinstance(target, nn.Module):
        return target, [member for member in members_of(target) if member.is_persistent]
    if not isinstance(target, Mapping):
        raise TypeError(f"cannot load into a {type(target).__name__}; pass a module or a mapping")
    nobody = nn.Module()
    for name, tensor in target.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the mapping must be from names to tensors, unlike at {name!r}")
        if tensor.is_meta:
            raise RequestError(f"{name!r} is on the meta device; pass the module that has it")
    return nobody, [Member(name, nobody, name, tensor) for name, tensor in target.items()]


def _dtype_option(value: object) -> torch.dtype | None:
    if value is None or value == "auto":
        return None
    name = str(value).removeprefix("torch.")
    dtype = getattr(torch, SHORT_NAMES.get(name, name), None)
    if not isinstance(dtype, torch.dtype) or dtype not in CASTABLE:
        raise RequestError(f"weights cannot be cast to {value!r}; use fp32, fp16, bf16 or fp64")
    return dtype


def _number_ties(members: list[Member], slots: list[Slot], declared: dict[str, str]) -> list[int]:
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
