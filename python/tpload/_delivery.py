"""Takes a model's slots through the pipeline, for `load_into` and `from_pretrained` alike."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from tpload import _native, _transformers
from tpload._collector import collector_paused
from tpload._conversions import Conversions, Fallback, Input
from tpload._dtensor import cut_out
from tpload._errors import RequestError
from tpload._options import Settings, to_settings
from tpload._results import Filled
from tpload._slots import (
    HOST,
    ON_DISK,
    Assembly,
    Listing,
    Recipient,
    Slot,
    Stored,
    device_numbered,
    dtype_named,
    is_cast_on_the_way,
    stored_in,
)

Supplier: TypeAlias = Callable[[Settings, Recipient], _native.Filled]
"""It fills from a checkpoint, or from other ranks."""

Convert: TypeAlias = Callable[[list[Stored], bool], tuple[Conversions, list[Slot]]]
"""It gets the stored tensors, and whether they are a dump of a model's memory."""


class Delivery:
    def __init__(
        self, model: torch.nn.Module, slots: list[Slot], convert: Convert | None = None
    ) -> None:
        self._model = model
        self._slots = slots
        self._convert = convert
        self._conversions: Conversions | None = None
        self._awaiting: dict[str, list[Slot]] = {}  # By the fallback's result that they get.
        self._made: dict[int, torch.Tensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """This rank's part of each slot that was not filled in place. Tied names share one, and
        what went to disk is on the meta device."""
        self.written: list[str] = []
        """The slots that were."""

    def run(
        self,
        supply: Supplier,
        options: Mapping[str, Any],
        *,
        strict: bool,
        adapts_alone: bool = False,
        ignores: Callable[[str], bool] = lambda name: False,
    ) -> Filled:
        is_leftover = _transformers.leftovers(self._model)

        def is_ignored(name: str) -> bool:
            if ignores(name) or is_leftover(name):
                return True
            found = self._conversions
            return found is not None and (
                name in found.discarded or is_leftover(found.unused.get(name, name))
            )

        recipient = Recipient(
            self._slots,
            strict,
            _transformers.base_prefix(self._model),
            is_ignored,
            self._allocate,
            self._adapt if self._convert else None,
            adapts_alone,
        )
        with collector_paused() if self._convert else contextlib.nullcontext():
            filled = supply(to_settings(options), recipient)
        self._collect(filled.fillings)
        report = json.loads(filled.report)
        self._fall_back(report)
        return Filled(report, filled.missing, filled.unexpected, dict(filled.device_map) or None)

    def _adapt(self, listing: Listing, is_as_held: bool) -> tuple[list[Assembly], list[Slot]]:
        assert self._convert is not None
        self._conversions, slots = self._convert(stored_in(listing), is_as_held)
        self._slots = self._with_inputs_of_fallbacks(self._conversions, slots)
        assemblies, self._conversions.assemblies = self._conversions.assemblies, []
        return assemblies, self._slots

    def _with_inputs_of_fallbacks(self, conversions: Conversions, slots: list[Slot]) -> list[Slot]:
        """Those load whole, in the place of the slots that they are for."""
        by_name = {_transformers.without_wrappers(slot.name): slot for slot in slots}
        followers: dict[int | None, list[Slot]] = {}
        for name, slot in by_name.items():
            if name not in conversions.made and slot.tie is not None:
                followers.setdefault(slot.tie, []).append(slot)
        inputs = []
        for recipe, _ in conversions.fallbacks:
            for name in filter(by_name.__contains__, recipe.outputs()):
                self._awaiting[name] = [by_name[name], *followers.pop(by_name[name].tie, [])]
            inputs += [_slot_for_input(each, by_name[recipe.name]) for each in recipe.inputs]
        awaiting = {slot.name for slots in self._awaiting.values() for slot in slots}
        return [slot for slot in slots if slot.name not in awaiting] + inputs

    def _allocate(self, index: int, dtype: str, gpu: int) -> int:
        shape = self._slots[index].shape
        self._made[index] = torch.empty(
            shape, dtype=dtype_named(dtype), device=device_numbered(gpu)
        )
        return self._made[index].data_ptr()

    def _collect(self, fillings: list[tuple[int, str] | None]) -> None:
        for slot, filling in zip(self._slots, fillings, strict=True):
            if filling is None:
                continue
            leader, dtype = filling
            if slot.storage is not None:
                self.written.append(slot.name)
                continue
            if leader not in self._made:
                self._made[leader] = torch.empty(
                    slot.shape, dtype=dtype_named(dtype), device="meta"
                )
            self.tensors[slot.name] = self._made[leader]
        self._made.clear()

    def _fall_back(self, report: dict[str, Any]) -> None:
        report["fallbacks"] = {}
        if self._conversions is None or not self._conversions.fallbacks:
            return
        fallbacks = self._conversions.fallbacks
        # A result may have the name of another's input.
        inputs = {
            each.source: self.tensors.pop(each.stored.name)
            for recipe, _ in fallbacks
            for each in recipe.inputs
        }
        for fallback in fallbacks:
            for name, whole in _converted(fallback, self._conversions.model, inputs).items():
                self._hand_over(name, whole)
                report["fallbacks"][name] = fallback.reason
        if self._awaiting:
            raise RequestError(
                f"transformers' own conversion did not make {next(iter(self._awaiting))!r}; "
                "build the model from this checkpoint's config"
            )
        name, reason = next(iter(report["fallbacks"].items()))
        report["warnings"].append(
            f"transformers' own code converted {len(report['fallbacks'])} of the tensors, each "
            f"from whole stored ones, such as {name!r} ({reason}); the report's fallbacks list them"
        )

    def _hand_over(self, name: str, whole: torch.Tensor) -> None:
        if name not in self._awaiting:
            raise RequestError(
                f"transformers' own conversion made {name!r}, for which there is no place; "
                "load this checkpoint with transformers"
            )
        slots = self._awaiting.pop(name)
        region = slots[0].region
        wanted = region.whole_shape if region else slots[0].shape
        if whole.shape != wanted:
            raise RequestError(
                f"{name!r} is {list(wanted)} here, and {list(whole.shape)} in the checkpoint; "
                "build the model from this checkpoint's config"
            )
        part = cut_out(whole, region) if region else whole.contiguous()
        self.tensors |= dict.fromkeys((slot.name for slot in slots), part)


def _slot_for_input(given: Input, target: Slot) -> Slot:
    stored = given.stored
    is_cast = is_cast_on_the_way(stored.dtype, given.dtype)
    where = target.storage.gpu if target.storage else target.destination
    return target._replace(
        name=stored.name,
        dtype=str(given.dtype if is_cast else stored.dtype),
        shape=stored.shape,
        storage=None,
        region=None,
        tie=None,
        dtype_is_final=target.dtype_is_final or target.storage is not None,
        destination=HOST if where == ON_DISK else where,
    )


def _converted(
    fallback: Fallback, model: Any, inputs: dict[int, torch.Tensor]
) -> dict[str, torch.Tensor]:
    def take(given: Input) -> torch.Tensor:
        tensor = inputs.pop(given.source)
        return tensor if is_cast_on_the_way(tensor.dtype, given.dtype) else tensor.to(given.dtype)

    try:
        return fallback.recipe.run(model, take)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise RequestError(
            f"transformers cannot make {fallback.recipe.name!r} of the stored tensors ({error}); "
            "build the model from this checkpoint's config"
        ) from error
