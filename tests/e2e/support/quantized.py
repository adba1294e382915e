"""Random quantised weights, and what they stand for, by each scheme's published definition."""

from dataclasses import dataclass

import torch

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in a word of each of its eight values.


def _unpacked(words, bits):
    """The values in the last axis's words, which form one little-endian stream of bits."""
    stream = (words.long().unsqueeze(-1) >> torch.arange(32)) & 1
    return (stream.flatten(-2).unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


@dataclass(frozen=True)
class Fp8:
    granularity: str
    block: int = 16

    def config(self):
        blocks = {"weight_block_size": [self.block] * 2} if self.granularity == "block" else {}
        return {"quant_method": "fp8"} | blocks

    def draw(self, rows, columns):
        scales = {
            "tensor": {"weight_scale": (), "input_scale": ()},
            "channel": {"weight_scale": (rows, 1)},
            "block": {"weight_scale_inv": (-(-rows // self.block), -(-columns // self.block))},
        }[self.granularity]
        weight = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        return {"weight": weight} | {leaf: torch.rand(shape) for leaf, shape in scales.items()}

    def dequantize(self, parts):
        weight = parts["weight"].float()
        if self.granularity != "block":
            return weight * parts["weight_scale"]
        scales = torch.kron(parts["weight_scale_inv"], torch.ones(self.block, self.block))
        assert all(0 <= a - b < self.block for a, b in zip(scales.shape, weight.shape, strict=True))
        return weight * scales[: weight.shape[0], : weight.shape[1]]


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group: int = 16
    desc_act: bool = False

    def config(self):
        return {
            "quant_method": "gptq",
            "bits": self.bits,
            "group_size": self.group,
            "desc_act": self.desc_act,
        }

    def draw(self, rows, columns):
        group = columns if self.group == -1 else self.group
        order = torch.randperm(columns) if self.desc_act else torch.arange(columns)
        return {
            "qweight": _words(columns * self.bits // 32, rows),
            "qzeros": _words(columns // group, rows * self.bits // 32),
            "scales": torch.rand(columns // group, rows).half(),
            "g_idx": (order // group).int(),
        }

    def dequantize(self, parts):
        groups = parts["g_idx"].long()
        if not self.desc_act:  # The numbers stay those of the whole weight.
            groups = groups - groups[0]
        zeros = _unpacked(parts["qzeros"], self.bits)[groups] + 1
        values = _unpacked(parts["qweight"].T, self.bits)
        return (values - zeros.T) * parts["scales"].float()[groups].T


@dataclass(frozen=True)
class Awq:
    group: int = 16

    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "gemm"}

    def draw(self, rows, columns):
        return {
            "qweight": _words(columns, rows // 8),
            "qzeros": _words(columns // self.group, rows // 8),
            "scales": torch.rand(columns // self.group, rows).half(),
        }

    def dequantize(self, parts):
        values, zeros = (
            _unpacked(parts[leaf], 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)
            for leaf in ("qweight", "qzeros")
        )
        zeros, scales = (
            x.repeat_interleave(self.group, 0) for x in (zeros, parts["scales"].float())
        )
        return ((values - zeros) * scales).T


def quantized(tensors, scheme):
    """`tensors`, with every projection replaced by a random quantised one."""
    torch.manual_seed(0)
    result = {}
    for name, whole in tensors.items():
        module = name.removesuffix(".weight")
        parts = scheme.draw(*whole.shape) if module.endswith("_proj") else {"weight": whole}
        result |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    return result


def dequantized(tensors, scheme):
    modules = {}
    for name, tensor in tensors.items():
        module, leaf = name.rsplit(".", 1)
        modules.setdefault(module, {})[leaf] = tensor
    return {
        f"{module}.weight": scheme.dequantize(parts)
        if module.endswith("_proj")
        else parts["weight"]
        for module, parts in modules.items()
    }
