"""Builds a model without values, and notes the tensors that `save_pretrained` would write."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from transformers import initialization
from transformers.core_model_loading import revert_weight_conversion

from tpload._excerpts import Dims, Excerpt, NotBoxesError
from tpload._recording import Recorded, stored_tensor
from tpload.describe import _splits
from tpload.describe._splits import NOT_UNDERSTOOD, Split
from tpload.describe._tracing import Trace, tracing


class Seen(NamedTuple):
    shape: Dims
    split: Split | None
    held_as: tuple[str, ...]
    """The tensors in memory that it is made of."""
    part_shapes: tuple[Dims, ...] = ()
    is_stack: bool = False
    is_of_expert: bool = False
    is_box: bool = False
    """Whether it is one box of one tensor in memory, in the same order."""
    tied_to: str | None = None


class Observation(NamedTuple):
    tensors: dict[str, Seen]
    in_memory: dict[str, Dims]
    computed: set[str]
    classes: dict[str, str]
    """Of the modules in memory that must stay on one device."""
    lists: dict[str, list[str]]
    base_prefix: str
    declares_plan: bool


def observe(model_class: Any, config: Any, trace: Trace) -> Observation:
    with (
        torch.device("meta"),
        initialization.no_init_weights(),
        initialization.meta_device_safe_creation_ops(),
        tracing(trace, of_attributes=True),
    ):
        model = model_class(config)
    in_memory = {name: tuple(map(int, each.shape)) for name, each in model.state_dict().items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors = _as_stored(model, in_memory, modules)
    return Observation(
        _with_ties(tensors, model.all_tied_weights_keys),
        in_memory,
        {name for name, _ in model.named_buffers()} - in_memory.keys(),
        {
            path: type(module).__name__
            for path, module in modules.items()
            if type(module).__name__ in model._no_split_modules
        },
        {
            "keep_fp32": sorted(model._keep_in_fp32_modules),
            "keep_fp32_strict": sorted(model._keep_in_fp32_modules_strict),
        },
        model.base_model_prefix,
        _splits.declares_plan(model),
    )


def _as_stored(model: Any, in_memory: dict[str, Dims], modules: dict[str, Any]) -> dict[str, Seen]:
    names = [name for name, shape in in_memory.items() if 0 not in shape]
    recorded = {n: stored_tensor(i, in_memory[n], torch.float32) for i, n in enumerate(names)}
    try:
        stored = revert_weight_conversion(model, dict(recorded))
    except NotBoxesError as error:
        raise NotBoxesError(f"saving it does more than rearrange its tensors: {error}") from error
    splits = _splits.splits_in_memory(model)
    lists = [path + "." for path, each in modules.items() if _splits.is_list_of_experts(path, each)]
    tensors = {}
    for name, tensor in stored.items():
        if not isinstance(tensor, Recorded):
            tensors[name] = Seen(tuple(tensor.shape), NOT_UNDERSTOOD, ())
            continue
        sources = [names[each.source] for each in tensor.excerpts]
        shape = tuple(map(int, tensor.dims))
        holder = sources[0].rpartition(".")[0]
        is_from_stack = _splits.is_stack_of_experts(modules[holder]) and "shared" not in holder
        is_stack = is_from_stack and len(shape) == len(in_memory[sources[0]])
        tensors[name] = Seen(
            shape,
            _splits.split_as_stored(shape, tensor.excerpts, [splits.get(s) for s in sources]),
            tuple(dict.fromkeys(sources)),
            tuple(each.shape for each in tensor.excerpts),
            is_stack,
            (is_from_stack and not is_stack) or sources[0].startswith(tuple(lists)),
            len(sources) == 1 and _is_in_order(tensor.excerpts[0]),
        )
    place = {name: i for i, name in enumerate(names)}

    def order(name: str) -> tuple[int, Dims]:
        if not isinstance(stored[name], Recorded):
            return len(names), ()
        return place[tensors[name].held_as[0]], stored[name].excerpts[0].first

    return {name: tensors[name] for name in sorted(tensors, key=order)}


def _is_in_order(excerpt: Excerpt) -> bool:
    axes = [axis for axis in excerpt.axes if axis >= 0]
    return axes == sorted(axes) and set(excerpt.steps) <= {1}


def _with_ties(tensors: dict[str, Seen], ties: dict[str, str]) -> dict[str, Seen]:
    stored_as = {seen.held_as: name for name, seen in tensors.items()}
    names = list(tensors)
    for pair in ties.items():
        if all((each,) in stored_as for each in pair):
            first, second = sorted((stored_as[each,] for each in pair), key=names.index)
            if not re.search(r"\.\d+\.", first):
                tensors[second] = tensors[second]._replace(tied_to=first)
    return tensors
