"""The other tests trust the reference slicing, so check it by computing with the slices."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from support.bits import assert_same_bits
from support.models import Gpt2, Llama
from support.reference import slices


def attend(q, k, v, head_dim):
    q, k, v = (part.unflatten(1, (-1, head_dim)).transpose(0, 1) for part in (q, k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1).flatten(1)


def llama_layer(x, tensors, head_dim):
    def linear(module, x):
        return x @ tensors[f"model.layers.0.{module}.weight"].T

    attended = attend(*(linear(f"self_attn.{part}_proj", x) for part in "qkv"), head_dim)
    gated = silu(linear("mlp.gate_proj", x)) * linear("mlp.up_proj", x)
    return linear("self_attn.o_proj", attended) + linear("mlp.down_proj", gated)


def gpt2_layer(x, tensors, head_dim):
    def get(name):
        return tensors[f"transformer.h.0.{name}"]

    fused = x @ get("attn.c_attn.weight") + get("attn.c_attn.bias")
    wide = silu(x @ get("mlp.c_fc.weight") + get("mlp.c_fc.bias"))
    attended = attend(*fused.chunk(3, 1), head_dim)
    return attended @ get("attn.c_proj.weight") + wide @ get("mlp.c_proj.weight")


@pytest.mark.parametrize(
    ("model", "layer", "tp"),
    [
        (Llama(), llama_layer, 4),
        (Llama(), llama_layer, 5),
        (Llama(heads=6, kv_heads=2), llama_layer, 4),
        (Gpt2(), gpt2_layer, 5),
    ],
)
def test_ranks_outputs_sum_to_the_whole_layers(model, layer, tp):
    whole = {name: tensor.double() for name, tensor in model.hf_tensors().items()}
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(5, model.heads * model.head_dim, dtype=torch.float64, generator=generator) / 8
    summed = sum(layer(x, held, model.head_dim) for held in slices(whole, model, tp))
    torch.testing.assert_close(summed, layer(x, whole, model.head_dim))


def test_comparison_sees_the_sign_of_zero():
    with pytest.raises(AssertionError, match="1 of 2 elements differ"):
        assert_same_bits(torch.tensor([1.0, -0.0]), torch.tensor([1.0, 0.0]), "zeros")
