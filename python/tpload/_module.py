"""Finds a module's tensors, and puts new ones in their places."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn


class Member(NamedTuple):
    """A parameter or a buffer, under one of its names."""

    name: str
    owner: nn.Module
    attribute: str
    tensor: torch.Tensor

    @property
    def is_persistent(self) -> bool:
        return self.attribute not in self.owner._non_persistent_buffers_set

    def put(self, tensor: torch.Tensor) -> None:
        # Not setattr, which accelerate's init_empty_weights turns into a move to the meta device.
        if isinstance(tensor, nn.Parameter) and self.attribute in self.owner._parameters:
            self.owner._parameters[self.attribute] = tensor
        else:
            self.owner._buffers[self.attribute] = tensor

    def successor(self, values: torch.Tensor) -> torch.Tensor:
        """These values, as the same kind of thing as this, with its attributes."""
        if not isinstance(self.tensor, nn.Parameter):
            return values
        parameter = nn.Parameter(values, self.tensor.requires_grad)
        parameter.__dict__ = vars(self.tensor) | vars(parameter)
        return parameter


def members_of(model: nn.Module) -> Iterator[Member]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                yield Member(f"{prefix}.{attribute}".lstrip("."), module, attribute, tensor)


@contextlib.contextmanager
def on_meta(members: Sequence[tuple[Member, torch.dtype]]) -> Iterator[None]:
    """Meanwhile each has that dtype and no values. Afterwards it is as before, whatever was put."""
    try:
        for member, dtype in members:
            absent = torch.empty(member.tensor.shape, dtype=dtype, device="meta")
            member.put(member.successor(absent))
        yield
    finally:
        for member, _ in members:
            member.put(member.tensor)
