"""Compares two models' tensors bit for bit."""

import contextlib

import torch


@contextlib.contextmanager
def alike_when_fresh():
    """New memory then holds the same in both models, and shows what a loader has left out."""
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def tensors_of(model):
    """Also those that are plain attributes, as some loaders set such."""
    return {
        f"{prefix}.{name}": each
        for prefix, module in model.named_modules()
        for name, each in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(each, torch.Tensor) and not each.is_meta
    }


def bytes_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def differences(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    return [
        name
        for name, each in found.items()
        if (type(each), each.dtype, each.shape)
        != (type(expected[name]), expected[name].dtype, expected[name].shape)
        or not torch.equal(bytes_of(each), bytes_of(expected[name]))
    ]
