"""The step of transformers' `from_pretrained` that brings in the weights."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading
from transformers.integrations import accelerate, deepspeed
from transformers.utils.loading_report import LoadStateDictInfo

from tpload import _native, _transformers
from tpload._conversions import Conversions
from tpload._delivery import Delivery
from tpload._errors import RequestError
from tpload._module import members_of
from tpload._slots import CASTABLE, HOST, ON_DISK, Slot, Stored, describe, dtype_named, number_ties


class PretrainedFill:
    def __init__(self, job: _native.Job, path: str, options: dict[str, Any], strict: bool) -> None:
        self._job, self._path, self._options, self._strict = job, path, options, strict
        self.report: dict[str, Any] = {}

    def load(self, model: Any, _sample: Any, _files: Any, settings: Any) -> tuple[Any, Any]:
        """In the place of `PreTrainedModel._load_pretrained_model`."""
        _require_supported(settings)
        # For transformers' own log. It is frozen, and was made without a path.
        object.__setattr__(settings, "pretrained_model_name_or_path", self._path)
        fitting = _Fitting(model, settings, self._path, self._strict)
        delivery = Delivery(model, list(fitting.slots.values()), fitting.convert)
        filled = delivery.run(
            functools.partial(self._job.fill, os.fsencode(self._path)),
            self._options,
            strict=False,
            adapts_alone=True,
            ignores=fitting.is_mismatched,
        )
        self.report = filled.report
        fitting.info.unexpected_keys.update(fitting.unexpected(filled.unexpected))
        if new := fitting.newly_initialized():
            self.report["warnings"].append(
                f"not in the checkpoint as the model has them, so newly initialised: {_list(new)}"
            )
        model._weight_conversions = [each for each in settings.weight_mapping if each.was_used()]
        return fitting.info, fitting.install(delivery.tensors)


def _require_supported(settings: Any) -> None:
    if deepspeed.is_deepspeed_zero3_enabled():
        raise RequestError("from_pretrained cannot fill a model under ZeRO-3; use transformers")
    if (quantizer := settings.hf_quantizer) is None:
        return
    method = quantizer.quantization_config.quant_method
    method = getattr(method, "value", method)
    if not quantizer.pre_quantized or method != "fp8":
        raise RequestError(
            f"from_pretrained cannot honour the quantization_config ({method}): it loads only "
            "checkpoints that are unquantised or stored in block FP8; use transformers"
        )


def _require_scales(inputs: list[Stored]) -> None:
    """Of a tensor that is not quantised in the model. transformers would just cast them."""
    scales = [each for each in inputs if "scale" in each.name.rpartition(".")[2]]
    quantized = [
        each for each in inputs if each.dtype not in {*CASTABLE, torch.bool} and each not in scales
    ]
    if len(quantized) > len(scales) and quantized[0].dtype.itemsize == 1:
        raise RequestError(
            f"{quantized[0].name!r} is {quantized[0].dtype} in the checkpoint, which is no use "
            "without its scale; restore the checkpoint's scales and its quantization_config"
        )


def _list(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _destination(name: str, device: Any) -> int:
    if device == "disk":
        return ON_DISK
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise RequestError(f"device_map puts {name!r} on {device}; only cpu, cuda and disk load")
    if device.type == "cpu":
        return HOST
    return torch.cuda.current_device() if device.index is None else int(device.index)


class _Fitting:
    """Gives each of the model's tensors the dtype and the device that transformers would."""

    def __init__(self, model: Any, settings: Any, path: str, strict: bool) -> None:
        self._model, self._settings, self._path, self._strict = model, settings, path, strict
        self.info = LoadStateDictInfo(
            missing_keys=set(model.state_dict()),
            unexpected_keys=set(),
            mismatched_keys=set(),
            error_msgs=[],
            conversion_errors={},
            skipped_pp_keys=set(),
        )
        self.slots = self._describe()
        self._dtypes = self._plan_dtypes()
        self._mismatched: set[str] = set()
        self._absent: list[str] = []
        self._conversions = Conversions(model, settings.weight_mapping, self.slots)

    def _describe(self) -> dict[str, Slot]:
        members = [each for each in members_of(self._model) if each.name in self.info.missing_keys]
        slots = [describe(each.name, each.tensor)._replace(storage=None) for each in members]
        ties = number_ties(members, slots, self._model.all_tied_weights_keys)
        devices = accelerate.expand_device_map(self._settings.device_map, [m.name for m in members])
        described = {}
        for member, slot, tie in zip(members, slots, ties, strict=True):
            where = _destination(slot.name, devices[slot.name])
            is_buffer = member.attribute in member.owner._buffers
            if where == ON_DISK and is_buffer and not self._settings.offload_buffers:
                where = HOST
            if where == ON_DISK and self._settings.disk_offload_folder is None:
                raise RequestError(
                    f"device_map puts {slot.name!r} on disk; give it a folder with offload_folder"
                )
            described[slot.name] = slot._replace(tie=tie, dtype_is_final=True, destination=where)
        return described

    def _plan_dtypes(self) -> dict[str, torch.dtype]:
        dtypes = {name: dtype_named(slot.dtype) for name, slot in self.slots.items()}
        if plan := self._settings.dtype_plan:
            pattern, globs, _ = core_model_loading.build_glob_alternation(list(plan))
            for name in dtypes:
                if found := pattern.search(name):
                    dtypes[name] = plan[globs[str(found.lastgroup)]]
        return dtypes

    def _choose_dtype(self, tensor: Stored, name: str, converter: Any) -> torch.dtype:
        dtype, quantizer = self._dtypes[name], self._settings.hf_quantizer
        if hasattr(quantizer, "get_new_dtype"):
            sample = torch.empty(0, dtype=tensor.dtype, device="meta")
            dtype = quantizer.get_new_dtype(converter, sample, dtype) or tensor.dtype
        elif quantizer is not None and (tensor.name != name or not tensor.dtype.is_floating_point):
            dtype = tensor.dtype
        return dtype

    def convert(self, stored: list[Stored], is_as_held: bool) -> tuple[Conversions, list[Slot]]:
        conversions = self._conversions
        conversions.find(stored, is_as_held, self._choose_dtype, lambda t, name: t.name == name)
        for recipe, _ in conversions.fallbacks:
            if self._dtypes[recipe.name] in CASTABLE:
                _require_scales([each.stored for each in recipe.inputs])
        if self._settings.ignore_mismatched_sizes:
            self._set_aside_mismatched()
        groups: dict[int | None, list[Slot]] = {}
        for slot in self.slots.values():
            groups.setdefault(slot.tie, []).append(slot)
        slots = [slot for group in groups.values() for slot in self._to_fill(group)]
        may_lack = _transformers.listed_in(self._model, "_keys_to_ignore_on_load_missing")
        self._absent = [name for name in self._absent if not may_lack(name)]
        if self._strict and (lacking := [n for n in self._absent if n not in self._mismatched]):
            raise RequestError(
                f"{self._path} does not fit the model, and nothing was written: it lacks "
                f"{_list(lacking)}; restore its files, or name its own class with model_class"
            )
        return conversions, slots

    def _set_aside_mismatched(self) -> None:
        for name, (shape, _) in self._conversions.made.items():
            slot = self.slots.get(name)
            if slot is None or shape is None:
                continue
            wanted = slot.region.whole_shape if slot.region else slot.shape
            if shape != wanted:
                self._mismatched.add(name)
                self.info.mismatched_keys.add((name, torch.Size(shape), torch.Size(wanted)))  # type: ignore[arg-type]
                self.info.missing_keys.discard(name)

    def _to_fill(self, tied: list[Slot]) -> list[Slot]:
        """Of names that are one tensor. transformers ties those that are not stored, if it can."""
        made, declared = self._conversions.made, self._model.all_tied_weights_keys
        stored = [slot for slot in tied if slot.name in made and slot.name not in self._mismatched]
        if not stored:
            self._absent += [slot.name for slot in tied]
            return []
        leader = stored[0]
        on_disk = {slot.destination == ON_DISK for slot in tied}
        if len(on_disk) > 1:
            for slot in tied:
                declared.pop(slot.name, None)
        return [
            slot._replace(
                dtype=str(made[(slot if slot in stored else leader).name].dtype),
                destination=(slot if len(on_disk) > 1 else leader).destination,
            )
            for slot in tied
            if slot in stored or True in on_disk or slot.name not in declared
        ]

    def is_mismatched(self, name: str) -> bool:
        return name in self._mismatched

    def newly_initialized(self) -> list[str]:
        return self._absent

    def unexpected(self, names: list[str]) -> list[str]:
        return [self._conversions.unused.get(name, name) for name in names]

    def install(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any] | None:
        """Returns the index of the offload folder, if anything is there."""
        folder = self._settings.disk_offload_folder
        on_disk = {name for name in tensors if self.slots[name].destination == ON_DISK}
        index = None
        if on_disk:
            Path(folder).mkdir(parents=True, exist_ok=True)
            is_written = any(tensors[name].is_meta for name in on_disk)
            index = json.loads(Path(folder, "index.json").read_text()) if is_written else {}
        for name, tensor in tensors.items():
            if index is not None and name in on_disk and not tensor.is_meta:
                accelerate.offload_weight(tensor, name, folder, index)
            core_model_loading.set_param_for_module(
                self._model,
                name,
                tensor.to("meta") if name in on_disk else tensor,
                self.info,
                self._settings.hf_quantizer,
            )
        # transformers ties what is missing without comparing it once more.
        for target, source in self._model.all_tied_weights_keys.items():
            if target in tensors and tensors[target] is tensors.get(source):
                self.info.missing_keys.add(target)
        return index
