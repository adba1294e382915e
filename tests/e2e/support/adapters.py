"""Adapters that peft trains and merges, and ones written by hand."""

import json
import warnings

import torch
from safetensors.torch import save_file

PREFIX = "base_model.model."


def save_adapter(base, folder, *, seed=0, is_exact=True, saving=None, **settings):
    """With random values. Exact ones are so coarse that no order of summing rounds them."""
    import peft

    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(base, peft.LoraConfig(**settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                values = torch.randn(parameter.shape, generator=generator)
                parameter.data.copy_((values * 8).round() / 64 if is_exact else values / 8)
        model.save_pretrained(folder, **(saving or {}))
    return folder


def merged_by_peft(base, *adapters):
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for adapter in adapters:
            adapted = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
            base = adapted.merge_and_unload()
    return base


def tensors_of(model):
    """A tie is there once, under its first name."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def write_adapter(folder, tensors, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {PREFIX + name: tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def factors(module, shape, rank=2):
    """Exact ones, for a weight of shape [out, in]."""
    generator = torch.Generator().manual_seed(rank)
    shapes = {"A": (rank, shape[1]), "B": (shape[0], rank)}
    return {
        f"{module}.lora_{side}.weight": torch.randint(-16, 17, size, generator=generator) / 64
        for side, size in shapes.items()
    }


def product_of(tensors, module):
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
