"""What a transformers model says of itself. Any other module just has none of these attributes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import torch
from torch import nn

from tpload._errors import RequestError
from tpload._module import Member, members_of


def _models_within(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With the prefixes of their tensors' names, outermost first."""
    for name, module in model.named_modules():
        if hasattr(module, "_init_weights") and hasattr(module, "base_model_prefix"):
            yield f"{name}.".lstrip("."), module


def base_prefix(model: nn.Module) -> str:
    return str(getattr(model, "base_model_prefix", ""))


def declared_ties(model: nn.Module) -> dict[str, str]:
    """From a name to the one that it is tied to. Building on meta, or sharding, can undo these."""
    return {
        prefix + target: prefix + source
        for prefix, inner in _models_within(model)
        for target, source in (getattr(inner, "all_tied_weights_keys", None) or {}).items()
    }


def listed_in(model: nn.Module, attribute: str) -> Callable[[str], bool]:
    """Tells the names that match a list of patterns which the model keeps."""
    patterns = {
        pattern
        for _, inner in _models_within(model)
        for pattern in getattr(inner, attribute, None) or ()
    }
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def leftovers(model: nn.Module) -> Callable[[str], bool]:
    """Tells the stored names that the model has no use for, such as buffers that it now makes."""
    is_declared = listed_in(model, "_keys_to_ignore_on_load_unexpected")
    made = {
        "." + ".".join(member.name.split(".")[-2:])
        for member in members_of(model)
        if not member.is_persistent
    }
    return lambda name: is_declared(name) or f".{name}".endswith(tuple(made))


def rebuild_buffers(model: nn.Module) -> list[tuple[Member, torch.Tensor]]:
    """Values for the buffers on the meta device that no checkpoint holds. It changes nothing."""
    by_owner: dict[nn.Module, list[Member]] = {}
    for member in members_of(model):
        if member.tensor.is_meta and not member.is_persistent:
            by_owner.setdefault(member.owner, []).append(member)
    models = list(_models_within(model))
    rebuilt: list[tuple[Member, torch.Tensor]] = []
    lost: list[str] = []
    for buffers in by_owner.values():
        makers = [inner for prefix, inner in models if buffers[0].name.startswith(prefix)]
        values = _initialize(makers[-1], buffers) if makers else {}
        rebuilt += [(each, values[each.attribute]) for each in buffers if each.attribute in values]
        lost += [each.name for each in buffers if each.attribute not in values]
    if lost:
        raise RequestError(
            "no checkpoint holds these buffers, and the model cannot make them again: "
            f"{', '.join(lost)}; build it under accelerate.init_empty_weights(), which keeps them"
        )
    return rebuilt


def _initialize(maker: nn.Module, buffers: list[Member]) -> dict[str, torch.Tensor]:
    """Runs the model's initialiser on one module, whose other tensors are meanwhile on meta."""
    owner = buffers[0].owner
    members = list(members_of(owner))
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        blanks = {each.attribute: torch.empty_like(each.tensor, device="cpu") for each in buffers}
        try:
            for member in members:
                absent = torch.empty(member.tensor.shape, dtype=member.tensor.dtype, device="meta")
                member.put(member.successor(absent))
            owner._buffers.update(blanks)
            getattr(maker, "_init_weights")(owner)  # noqa: B009
            made = {attribute: owner.get_buffer(attribute) for attribute in blanks}
        finally:
            for member in members:
                member.put(member.tensor)
    return {
        attribute: tensor
        for attribute, tensor in made.items()
        if not tensor.is_meta and (tensor is not blanks[attribute] or tensor._version > 0)
    }
