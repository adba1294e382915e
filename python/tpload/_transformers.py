"""What a transformers model says of itself. Any other module just has none of these attributes."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tpload._module import members_of

OLDEST = (5, 17)

# As in src/model/names.cpp.
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod)\.)+|(?<![^.])(?:_orig_mod|\w*_wrapped_module)\.")


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def models_within(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With the prefixes of their tensors' names, outermost first."""
    for name, module in model.named_modules():
        if hasattr(module, "_init_weights") and hasattr(module, "base_model_prefix"):
            yield f"{name}.".lstrip("."), module


def is_supported(version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of a transformers that is new enough to describe its conversions."""
    library = sys.modules.get("transformers")
    if library is None or not is_supported(library.__version__):
        return False
    return isinstance(module, library.PreTrainedModel)


def pretrained_model(model: nn.Module) -> Any:
    """The transformers model that this is, under any wrappers, or None."""
    prefix, inner = next(models_within(model), ("", model))
    return inner if is_pretrained(inner) and not without_wrappers(prefix) else None


def base_prefix(model: nn.Module) -> str:
    inner = pretrained_model(model)
    return str(getattr(model if inner is None else inner, "base_model_prefix", ""))


def weight_transforms(model: Any) -> list[Any]:
    """Its renamings and converters, with those for the scales of any FP8 modules."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    quantizer = None
    if any(name.endswith("_scale_inv") for name, _ in model.named_parameters()):
        from transformers import FineGrainedFP8Config
        from transformers.quantizers.auto import AutoHfQuantizer

        quantizer = AutoHfQuantizer.from_config(FineGrainedFP8Config(), pre_quantized=True)
    return get_model_conversion_mapping(model, None, quantizer)


def built_again(model: Any, dtype: torch.dtype) -> nn.Module:
    """On the meta device. It is empty if the class needs more than its config."""
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    with contextlib.ExitStack() as contexts, contextlib.suppress(TypeError):
        for context in model.get_init_context(dtype, False, False, False):
            contexts.enter_context(context)
        twin: nn.Module = type(model)(config)
        return twin
    return nn.Module()


def is_hollow(model: nn.Module) -> bool:
    """Whether it was built on the meta device, which a few classes ignore for some parameters."""
    real = [name for name, each in model.named_parameters() if not each.is_meta]
    inner = pretrained_model(model)
    if len(real) == len(list(model.parameters())):
        return False
    if not real or inner is None:
        return not real
    twin = built_again(inner, torch.float32)
    always_real = {name for name, each in twin.named_parameters() if not each.is_meta}
    return always_real.issuperset(map(without_wrappers, real))


def declared_ties(model: nn.Module) -> dict[str, str]:
    """From a name to the one that it is tied to. Building on meta, or sharding, can undo these."""
    return {
        prefix + target: prefix + source
        for prefix, inner in models_within(model)
        for target, source in (getattr(inner, "all_tied_weights_keys", None) or {}).items()
    }


def listed_in(model: nn.Module, attribute: str) -> Callable[[str], bool]:
    """Tells the names that match a list of patterns which the model keeps."""
    patterns = {
        pattern
        for _, inner in models_within(model)
        for pattern in getattr(inner, attribute, None) or ()
    }
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def leftovers(model: nn.Module) -> Callable[[str], bool]:
    """Tells the stored names that the model has no use for, such as buffers that it now makes."""
    is_declared = listed_in(model, "_keys_to_ignore_on_load_unexpected")
    made = [member.name for member in members_of(model) if not member.is_persistent]
    # A buffer may have moved with its module, as rotary tables have. A bare name says too little.
    endings = tuple({"." + ".".join(name.split(".")[-2:]) for name in made if "." in name})
    starts = ("", f"{base_prefix(model)}.")
    at_top = {start + name for start in starts for name in made if "." not in name}
    return lambda name: (
        is_declared(name) or f".{name}".endswith(endings) or without_wrappers(name) in at_top
    )
