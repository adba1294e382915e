"""Loads into a module, or into a mapping of tensors."""

from __future__ import annotations

import json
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
from tpload._slots import Recipient, Slot, describe, device_numbered, dtype_named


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
        self._slots = self._describe()
        self._strict = bool(strict)

    def load(self, job: _native.Job, path: bytes) -> None:
        self._follow_mesh()
        recipient = Recipient(
            self._slots,
            self._strict,
            _transformers.base_prefix(self._model),
            _transformers.leftovers(self._model),
            self._allocate,
        )
        filled = job.fill(path, to_settings(self._options), recipient)
        successors: dict[int, torch.Tensor] = {}
        for member, slot, filling in zip(self._members, self._slots, filled.fillings, strict=True):
            if filling is None:
                continue
            leader, dtype = filling
            if slot.storage is None:
                if leader not in successors:
                    successors[leader] = self._successor(leader, dtype)
                self._replacements.append((member, successors[leader]))
            elif not member.tensor.is_inference():
                torch.autograd.graph.increment_version(member.tensor)
        device_map = dict(filled.device_map) or None
        if device_map is None:
            self._move_own_buffers()
        self._result = Filled(
            json.loads(filled.report), filled.missing, filled.unexpected, device_map
        )

    def commit(self) -> Filled:
        for member, tensor in self._replacements:
            member.put(tensor)
        return self._result

    def _describe(self) -> list[Slot]:
        slots = [describe(member.name, member.tensor) for member in self._members]
        ties = _number_ties(self._members, slots, _transformers.declared_ties(self._model))
        keeps = _transformers.listed_in(self._model, "_keep_in_fp32_modules")
        keeps_strictly = _transformers.listed_in(self._model, "_keep_in_fp32_modules_strict")
        return [
            slot._replace(
                storage=None if self._is_hollow else slot.storage,
                tie=tie,
                keep_fp32=keeps(slot.name),
                keep_fp32_strict=keeps_strictly(slot.name),
            )
            for slot, tie in zip(slots, ties, strict=True)
        ]

    def _successor(self, index: int, dtype: str) -> torch.Tensor:
        """What goes to disk stays on meta, in the dtype to which accelerate will cast it."""
        member = self._members[index]
        if index not in self._made:
            absent = torch.empty_like(member.tensor, dtype=dtype_named(dtype), device="meta")
            return member.successor(absent)
        return member.successor(with_local_part(member.tensor, self._made[index]))

    def _follow_mesh(self) -> None:
        """A new DTensor belongs on its mesh's kind of device."""
        for member in self._members:
            if is_dtensor(member.tensor) and member.tensor.is_meta:
                kind = member.tensor.device_mesh.device_type
                self._options["device"] = kind
                self._options["gpu"] = torch.cuda.current_device() if kind == "cuda" else None
                return

    def _allocate(self, index: int, dtype: str, gpu: int) -> int:
        shape = self._slots[index].shape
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
