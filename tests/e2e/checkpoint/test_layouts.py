"""--layout: renaming, the rotary row order and fusing, from any source at any size."""

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.loading import try_load
from support.models import Llama
from support.reference import slices

MODEL = Llama(heads=12, kv_heads=6, head_dim=8)


def renamed(tensors, new_names):
    return dict(zip(new_names, tensors.values(), strict=True))


def permuted(tensors, model, to_halves):
    """The view and transpose of transformers' Llama conversion, or their inverse."""
    split = (model.head_dim // 2, 2) if to_halves else (2, model.head_dim // 2)
    return {
        name: whole.view(-1, *split, model.hidden).transpose(1, 2).reshape(whole.shape)
        if name.split(".")[-2] in ("wq", "wk", "q_proj", "k_proj")
        else whole
        for name, whole in tensors.items()
    }


def meta_as_hf(model):
    return renamed(permuted(model.meta_tensors(), model, to_halves=True), model.hf_tensors())


def hf_as_meta(model):
    return renamed(permuted(model.hf_tensors(), model, to_halves=False), model.meta_tensors())


def as_vllm(tensors, model, tp):
    padded = {
        name: torch.cat([whole, whole.new_zeros(-len(whole) % 64, model.hidden)])
        if name.endswith(("embed_tokens.weight", "lm_head.weight"))
        else whole
        for name, whole in tensors.items()
    }
    ranks = slices(padded, model, tp)
    for held in ranks:
        for layer in range(model.layers):
            for fused, parts in [
                (
                    "self_attn.qkv_proj",
                    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                ),
                ("mlp.gate_up_proj", ["mlp.gate_proj", "mlp.up_proj"]),
            ]:
                own = [held.pop(f"model.layers.{layer}.{part}.weight") for part in parts]
                held[f"model.layers.{layer}.{fused}.weight"] = torch.cat(own)
    return ranks


@pytest.mark.parametrize(("shards", "tp"), [(1, 1), (2, 3), (3, 2)])
def test_meta_to_hf(folder, load, device, shards, tp):
    loaded = load(write_meta(folder, MODEL, shards), "--layout", "hf", ranks=tp, device=device)
    assert_ranks_hold(loaded.ranks, slices(meta_as_hf(MODEL), MODEL, tp))


def test_the_row_order_is_that_of_transformers(folder, load):
    """Meta turns neighbouring rows as complex numbers; transformers must get the same scores."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    model = Llama(heads=2, kv_heads=2, head_dim=8, layers=1, dtype=torch.float32)
    stored = model.meta_tensors()
    [held] = load(write_meta(folder, model, 2), "--layout", "hf").ranks
    inputs = torch.randn(5, model.hidden, generator=torch.Generator().manual_seed(0))
    angles = torch.outer(torch.arange(5.0), 10000 ** (-torch.arange(0, 8, 2) / 8))

    def heads(weight):
        return (inputs @ weight.T).view(5, 2, 8).transpose(0, 1)

    def turned_in_pairs(weight):
        pairs = torch.view_as_complex(heads(weight).reshape(2, 5, 4, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones(5, 4), angles)).flatten(2)

    meta_q, meta_k = (turned_in_pairs(stored[f"layers.0.attention.w{x}.weight"]) for x in "qk")
    q, k = (heads(held[f"model.layers.0.self_attn.{x}_proj.weight"])[None] for x in "qk")
    both = torch.cat([angles, angles], -1)[None]
    q, k = apply_rotary_pos_emb(q, k, both.cos(), both.sin())
    torch.testing.assert_close((q @ k.mT)[0], meta_q @ meta_k.mT, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("io", ["cached", "direct"])
@pytest.mark.parametrize("layout", ["hf", "meta"])
def test_heads_larger_than_the_staging_buffers(folder, load, layout, io):
    model = Llama(heads=6, kv_heads=2, head_dim=100, layers=1)
    source = write_meta(folder, model, 2) if layout == "hf" else write_hf(folder, model)
    options = ["--layout", layout, "--staging", "1MiB", "--io", io, "--threads", 8]
    loaded = load(source, *options, "--dtype", "fp32", "--dp", 2, ranks=4)
    expected = meta_as_hf(model) if layout == "hf" else hf_as_meta(model)
    assert_ranks_hold(loaded.ranks, slices(expected, model, 2, dp=2, dtype=torch.float32))


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_meta_to_vllm_and_back_from_the_saved_folder(folder, load, tp):
    model = Llama(heads=8, kv_heads=2, head_dim=6)
    fused = load(write_meta(folder, model, 2), "--layout", "vllm", ranks=tp)
    assert_ranks_hold(fused.ranks, as_vllm(meta_as_hf(model), model, tp))
    back = load(fused.folder, "--layout", "meta", ranks=2)
    assert_ranks_hold(back.ranks, slices(model.meta_tensors(), model, 2))


def test_uneven_heads_around_a_repeated_kv_head(folder, load):
    model = Llama(heads=6, kv_heads=2)
    fused = load(write_hf(folder, model), "--layout", "vllm", "--uneven", ranks=4)
    assert_ranks_hold(fused.ranks, as_vllm(model.hf_tensors(), model, 4))
    assert_ranks_hold(load(fused.folder, "--layout", "hf").ranks, [model.hf_tensors()])


def test_megatron_interleaves_by_kv_group(folder, load):
    tensors = MODEL.hf_tensors()
    loaded = load(write_hf(folder, MODEL), "--layout", "megatron", ranks=2)
    q, k, v = (tensors[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qkv")
    groups = torch.cat([part.view(MODEL.kv_heads, -1, MODEL.hidden) for part in (q, k, v)], 1)
    for held, own in zip(loaded.ranks, groups.chunk(2), strict=True):
        assert torch.equal(
            held["decoder.layers.1.self_attention.linear_qkv.weight"], own.flatten(0, 1)
        )
    assert_ranks_hold(
        load(loaded.folder, "--layout", "hf", ranks=3).ranks, slices(tensors, MODEL, 3)
    )


def test_hf_takes_wrappers_off(folder, load):
    tensors = MODEL.hf_tensors()
    wrapped = {f"module._orig_mod.{name}": whole for name, whole in tensors.items()}
    loaded = load(write_safetensors(folder, wrapped, MODEL.hf_config()), "--layout", "hf")
    assert_ranks_hold(loaded.ranks, [tensors])


def test_an_unknown_layout_is_refused(folder):
    try_load(write_hf(folder, MODEL), "--layout", "gguf").failed(2, "gguf", "hf", "meta", "vllm")
