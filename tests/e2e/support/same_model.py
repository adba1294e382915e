"""Compares a model with the one that transformers loads."""

import torch
from torch.distributed.tensor import DTensor

from support.bits import assert_same_bits


def all_tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def ties_of(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return sorted(names.values())


def _local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().contiguous()


def assert_same_tensors(model, expected):
    held, wanted = all_tensors(model), all_tensors(expected)
    assert sorted(held) == sorted(wanted)
    for name, tensor in wanted.items():
        for quality in ("placements", "device", "requires_grad"):
            assert getattr(held[name], quality, None) == getattr(tensor, quality, None), name
        if not tensor.is_meta:
            ours, theirs = _local(held[name]), _local(tensor)
            if theirs.is_complex():
                ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
            assert_same_bits(ours, theirs, name)
    assert ties_of(model) == ties_of(expected)


def assert_same_model(model, expected):
    assert type(model) is type(expected)
    assert_same_tensors(model, expected)
    assert not any(module.training for module in model.modules())
    assert model.config.to_dict() == expected.config.to_dict()
    assert getattr(model, "generation_config", None) == getattr(expected, "generation_config", None)
