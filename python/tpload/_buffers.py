"""Makes the buffers that no checkpoint holds, as a transformers model's own loading would."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from tpload._errors import RequestError
from tpload._module import Member, members_of, on_meta
from tpload._slots import CASTABLE, castable_named
from tpload._transformers import built_again, is_pretrained, models_within, without_wrappers


def rebuild_buffers(
    model: nn.Module, is_hollow: bool, dtype: object
) -> list[tuple[Member, torch.Tensor]]:
    """Values for those that are on the meta device, or do not suit `dtype`. It changes nothing."""
    models = list(models_within(model))
    buffers = [member for member in members_of(model) if not member.is_persistent]
    dtypes = _proper_dtypes(models, buffers, castable_named(dtype)) if is_hollow else {}
    by_owner: dict[nn.Module, list[Member]] = {}
    for member in buffers:
        proper = dtypes.get(without_wrappers(member.name), member.tensor.dtype)
        if member.tensor.is_meta or proper != member.tensor.dtype:
            blank = torch.empty_like(member.tensor, dtype=proper, device="meta")
            by_owner.setdefault(member.owner, []).append(member._replace(tensor=blank))
    rebuilt: list[tuple[Member, torch.Tensor]] = []
    lost: list[str] = []
    for wanted in by_owner.values():
        values = _initialize_nearby(model, models, wanted)
        rebuilt += [(each, values[each.attribute]) for each in wanted if each.attribute in values]
        lost += [each.name for each in wanted if each.attribute not in values]
    if lost:
        raise RequestError(
            "no checkpoint holds these buffers, and the model cannot make them again: "
            f"{', '.join(lost)}; build it in the dtype that it is to have, and under "
            "accelerate.init_empty_weights(), which keeps them"
        )
    return rebuilt


def _proper_dtypes(
    models: list[tuple[str, nn.Module]], buffers: list[Member], requested: torch.dtype | None
) -> dict[str, torch.dtype]:
    """Only building the model tells which buffers follow its dtype, and which stay in fp32."""
    dtypes: dict[str, torch.dtype] = {}
    done: tuple[str, ...] = ()
    for prefix, model in models:
        if prefix.startswith(done) or not is_pretrained(model):
            continue
        done += (prefix,)
        present = {each.tensor.dtype for each in buffers if each.name.startswith(prefix)} & CASTABLE
        counts = Counter(each.dtype for each in model.parameters() if each.dtype in CASTABLE)
        built = max(counts, key=counts.__getitem__, default=None)
        dtype = requested or built
        if dtype is None or not present or (dtype == built and present == {torch.float32}):
            continue
        for name, buffer in built_again(model, dtype).named_buffers(remove_duplicate=False):
            dtypes[without_wrappers(prefix + name)] = buffer.dtype
    return dtypes


def _initialize_nearby(
    model: nn.Module, models: list[tuple[str, nn.Module]], buffers: list[Member]
) -> dict[str, torch.Tensor]:
    """An initialiser may fill a module's buffers when it comes to that module, or to one above."""
    values: dict[str, torch.Tensor] = {}
    path = buffers[0].name
    while path and len(values) < len(buffers):
        path = path.rpartition(".")[0]
        makers = [inner for prefix, inner in models if f"{path}.".startswith(prefix)]
        if not makers:
            break
        values = _initialize(makers[-1], model.get_submodule(path), buffers) | values
    return values


def _initialize(maker: Any, module: nn.Module, buffers: list[Member]) -> dict[str, torch.Tensor]:
    """Runs the model's initialiser on one module, whose other tensors are meanwhile on meta."""
    owner = buffers[0].owner
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        blanks = {each.attribute: torch.empty_like(each.tensor, device="cpu") for each in buffers}
        with on_meta([(each, each.tensor.dtype) for each in members_of(module)]):
            owner._buffers.update(blanks)
            maker._init_weights(module)
            made = {attribute: owner.get_buffer(attribute) for attribute in blanks}
    return {
        attribute: tensor
        for attribute, tensor in made.items()
        if not tensor.is_meta and (tensor is not blanks[attribute] or tensor._version > 0)
    }
