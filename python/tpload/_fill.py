"""Loads into a module, or into a mapping of tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tpload import _transformers
from tpload._buffers import rebuild_buffers
from tpload._conversions import Conversions
from tpload._delivery import Delivery, Supplier
from tpload._dtensor import is_dtensor, local_part, with_local_part
from tpload._errors import RequestError
from tpload._module import Member, members_of, on_meta
from tpload._results import Filled
from tpload._slots import (
    Slot,
    Stored,
    castable_named,
    describe,
    dtype_named,
    is_cast_on_the_way,
    number_ties,
)


class Filler:
    """Tensors on the meta device are replaced only by `commit`, once every rank has succeeded."""

    def __init__(self, target: object, strict: bool, options: Mapping[str, Any]) -> None:
        self._model, members = _open(target)
        self._members = {member.name: member for member in members}
        self._options = dict(options)

        # accelerate's init_empty_weights leaves buffers on the host; they count as on meta too.
        self._is_hollow = _transformers.is_hollow(self._model)
        self._pretrained = _transformers.pretrained_model(self._model)
        self._rebuilt = rebuild_buffers(self._model, self._is_hollow, options.get("dtype"))
        self._replacements = list(self._rebuilt)
        self._slots = self._describe(members)
        self._strict = bool(strict)

    def load(self, supply: Supplier) -> None:
        self._follow_mesh()
        convert = None if self._pretrained is None else self._convert
        delivery = Delivery(self._model, self._slots, convert)
        # A converter may cast to the dtype that it finds in the model.
        with on_meta(self._new_dtypes()):
            self._result = delivery.run(supply, self._options, strict=self._strict)
        for name in delivery.written:
            if not self._members[name].tensor.is_inference():
                torch.autograd.graph.increment_version(self._members[name].tensor)
        self._take(delivery.tensors)
        if self._result.device_map is None:
            self._move_own_buffers(delivery.tensors)

    def commit(self) -> Filled:
        for member, tensor in self._replacements:
            member.put(tensor)
        return self._result

    def _describe(self, members: list[Member]) -> list[Slot]:
        slots = [describe(member.name, member.tensor) for member in members]
        ties = number_ties(members, slots, _transformers.declared_ties(self._model))
        keeps = _transformers.listed_in(self._model, "_keep_in_fp32_modules")
        keeps_strictly = _transformers.listed_in(self._model, "_keep_in_fp32_modules_strict")
        requested = castable_named(self._options.get("dtype"))
        if requested and self._is_hollow and self._pretrained is not None:
            built = _built_in(self._pretrained, slots)
            slots = [s._replace(dtype=str(requested)) if s.dtype == built else s for s in slots]
        return [
            slot._replace(
                storage=None if self._is_hollow else slot.storage,
                tie=tie,
                keep_fp32=keeps(slot.name),
                keep_fp32_strict=keeps_strictly(slot.name),
            )
            for slot, tie in zip(slots, ties, strict=True)
        ]

    def _new_dtypes(self) -> list[tuple[Member, torch.dtype]]:
        wanted = [(self._members[slot.name], dtype_named(slot.dtype)) for slot in self._slots]
        return [(member, dtype) for member, dtype in wanted if member.tensor.dtype != dtype]

    def _convert(self, stored: list[Stored], is_as_held: bool) -> tuple[Conversions, list[Slot]]:
        dtypes = {
            _transformers.without_wrappers(slot.name): dtype_named(slot.dtype)
            for slot in self._slots
        }
        prefix = _transformers.base_prefix(self._model) + "."

        def choose_dtype(tensor: Stored, name: str, converter: Any) -> torch.dtype:
            return dtypes[name] if is_cast_on_the_way(tensor.dtype, dtypes[name]) else tensor.dtype

        def is_found_anyway(tensor: Stored, name: str) -> bool:
            """Left as it is, it keeps its architecture's rules for slices and device maps."""
            spellings = (tensor.name, *tensor.other_names)
            return name.removeprefix(prefix) in (each.removeprefix(prefix) for each in spellings)

        transforms = _transformers.weight_transforms(self._pretrained)
        conversions = Conversions(self._pretrained, transforms, dtypes)
        conversions.find(stored, is_as_held, choose_dtype, is_found_anyway)
        if conversions.fallbacks and any(map(self._options.get, ("device_map", "max_memory"))):
            raise RequestError(
                f"only transformers' own code can make {conversions.fallbacks[0].recipe.name!r}, "
                "which a device map of load_into cannot place; use tpload.from_pretrained"
            )
        return conversions, self._slots

    def _take(self, tensors: dict[str, torch.Tensor]) -> None:
        """What went to disk stays on meta, in the dtype to which accelerate will cast it."""
        self._require_one_value_each(tensors)
        successors: dict[int, torch.Tensor] = {}
        for name, tensor in tensors.items():
            member = self._members[name]
            if not self._is_hollow and not member.tensor.is_meta:
                with torch.inference_mode(member.tensor.is_inference()), torch.no_grad():
                    local_part(member.tensor).copy_(tensor)
                continue
            if id(tensor) not in successors:
                successors[id(tensor)] = member.successor(with_local_part(member.tensor, tensor))
            self._replacements.append((member, successors[id(tensor)]))

    def _require_one_value_each(self, tensors: dict[str, torch.Tensor]) -> None:
        """A tie can come undone, but a module under two names has one place for each tensor."""
        firsts: dict[tuple[int, str], str] = {}
        for name, tensor in tensors.items():
            member = self._members[name]
            first = firsts.setdefault((id(member.owner), member.attribute), name)
            if _are_known_to_differ(tensors[first], tensor):
                raise RequestError(
                    f"{name!r} and {first!r} are one tensor of one module here, and come with "
                    "different values; give each name a module of its own"
                )

    def _follow_mesh(self) -> None:
        """A new DTensor belongs on its mesh's kind of device."""
        for member in self._members.values():
            if is_dtensor(member.tensor) and member.tensor.is_meta:
                kind = member.tensor.device_mesh.device_type
                self._options["device"] = kind
                self._options["gpu"] = torch.cuda.current_device() if kind == "cuda" else None
                return

    def _move_own_buffers(self, made: dict[str, torch.Tensor]) -> None:
        """Those that no checkpoint holds follow the other tensors to their device."""
        tensors = [*made.values(), *self._model.parameters()]
        device = next((each.device for each in tensors if not each.is_meta), None)
        kept = [
            (member, member.tensor)
            for member in members_of(self._model)
            if self._is_hollow and not member.is_persistent and not member.tensor.is_meta
        ]
        self._replacements += [(member, each.to(device)) for member, each in kept + self._rebuilt]


def _are_known_to_differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or a.is_meta or b.is_meta or a.dtype != b.dtype:
        return False
    return not torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (a, b)))


def _built_in(model: Any, slots: list[Slot]) -> str | None:
    """Most of its tensors may be fp32 whatever it was built in, so the config comes first."""
    counts = Counter(slot.dtype for slot in slots if castable_named(slot.dtype))
    declared = str(model.config.dtype)
    return declared if declared in counts else max(counts, key=counts.__getitem__, default=None)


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
