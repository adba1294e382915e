"""Compares tensors as bits, so that -0 differs from 0 and a NaN equals itself."""

import torch

INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(actual, expected, label):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    integer = INTEGER_OF_WIDTH[expected.itemsize]
    actual_bits, expected_bits = actual.view(integer), expected.view(integer)
    if not torch.equal(actual_bits, expected_bits):
        wrong = (actual_bits != expected_bits).nonzero()
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{label}: {len(wrong)} of {expected.numel()} elements differ; at {first}, "
            f"{actual[first].item()} should be {expected[first].item()}"
        )


def assert_ranks_hold(actual, expected):
    assert len(actual) == len(expected)
    for rank, (held, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert sorted(held) == sorted(wanted), f"rank {rank}"
        for name, tensor in wanted.items():
            assert_same_bits(held[name], tensor, f"rank {rank}, {name}")


def byte_count(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())
