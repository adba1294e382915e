"""--overlay with full checkpoints; the format tests cover diffs."""

import json

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.loading import try_load
from support.models import Llama
from support.quantized import Fp8, Gptq, quantized
from support.reference import slices
from support.resharding import reshard

NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


def test_later_checkpoints_replace_earlier_tensors_and_untie_them(folder, tmp_path, load):
    model = Llama(tied=True)
    base = model.hf_tensors()
    first = {NORM: base[NORM] * 2, EMBEDDING: -base[EMBEDDING], HEAD: base[EMBEDDING] * 3}
    second = {f"module.{NORM}": base[NORM].float() * 4}
    options = []
    for number, tensors in enumerate([first, second]):
        options += ["--overlay", write_safetensors(tmp_path / f"overlay{number}", tensors)]
    loaded = load(write_hf(folder, model), *options, ranks=3)
    assert_ranks_hold(loaded.ranks, slices(base | first | {NORM: base[NORM] * 4}, model, 3))


def test_the_config_says_that_the_tie_has_ended(folder, tmp_path):
    model = Llama(tied=True)
    embedding = model.hf_tensors()[EMBEDDING]
    overlay = write_safetensors(tmp_path / "overlay", {EMBEDDING: embedding, HEAD: -embedding})
    out = reshard(write_hf(folder, model), tmp_path / "out", "--to", "hf", "--overlay", overlay)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_t5_with_a_head_of_its_own_still_scales_its_output(folder, tmp_path):
    config = T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model = T5ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(-model.shared.weight)
    top = {"shared.weight": model.shared.weight.data, HEAD: model.lm_head.weight.data}
    overlay = write_safetensors(tmp_path / "overlay", top)
    out = reshard(folder, tmp_path / "out", "--to", "hf", "--overlay", overlay)
    tokens = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.arange(5)[None])
    loaded = T5ForConditionalGeneration.from_pretrained(out)
    torch.testing.assert_close(loaded(**tokens).logits, model(**tokens).logits)


def test_a_tie_stored_once_replaces_both_members(folder, tmp_path, load):
    model = Llama(tied=True)
    base = model.hf_tensors()
    base[HEAD] = base[EMBEDDING] * 2
    new = -base[EMBEDDING]
    overlay = write_safetensors(tmp_path / "overlay", {EMBEDDING: new})
    loaded = load(write_safetensors(folder, base, model.hf_config()), "--overlay", overlay)
    assert_ranks_hold(loaded.ranks, [base | {EMBEDDING: new, HEAD: new}])


def test_an_overlay_of_another_model_is_refused(folder, tmp_path):
    other = write_safetensors(tmp_path / "other", {NORM: torch.ones(7)})
    try_load(write_hf(folder, Llama()), "--overlay", other).failed(1, "--overlay", NORM, "[7]")


QUANTIZED = Llama(heads=6, kv_heads=6, head_dim=16, ffn_multiple=32, layers=1)
QUERY = "model.layers.0.self_attn.q_proj"


def write_quantized(folder, scheme):
    config = QUANTIZED.hf_config() | {"quantization_config": scheme.config()}
    return write_safetensors(folder, quantized(QUANTIZED.hf_tensors(), scheme), config)


def test_an_added_bias_is_cut_where_its_quantised_weight_is(folder, tmp_path, load):
    bias = torch.arange(96.0).bfloat16()
    overlay = write_safetensors(tmp_path / "overlay", {f"{QUERY}.bias": bias})
    base = write_quantized(folder, Fp8("block", 32))
    ranks = load(base, "--overlay", overlay, "--uneven", ranks=2).ranks
    assert [len(held[f"{QUERY}.weight"]) for held in ranks] == [64, 32]
    assert [held[f"{QUERY}.bias"].tolist() for held in ranks] == [
        part.tolist() for part in bias.split(64)
    ]


def test_what_an_overlay_supplies_is_no_longer_missing(folder, tmp_path, load):
    model = Llama(layers=1)
    base = model.hf_tensors()
    overlay = write_safetensors(tmp_path / "overlay", {HEAD: base.pop(HEAD)})
    write_safetensors(folder, base, model.hf_config())
    assert "lacks" not in load(folder, "--overlay", overlay, "--layout", "meta").outcome.stderr


@pytest.mark.parametrize(
    ("scheme", "kept"), [(Fp8("channel"), "weight_scale"), (Gptq(), "scales")], ids=str
)
def test_new_quantised_values_need_their_own_scales(folder, tmp_path, load, scheme, kept):
    base = quantized(QUANTIZED.hf_tensors(), scheme)
    tripled = quantized({name: 3 * t for name, t in QUANTIZED.hf_tensors().items()}, scheme)
    module = {name: tensor for name, tensor in tripled.items() if name.startswith(QUERY)}
    whole = write_safetensors(tmp_path / "whole", module)
    write_quantized(folder, scheme)
    assert_ranks_hold(load(folder, "--overlay", whole).ranks, [base | module])
    del module[f"{QUERY}.{kept}"]
    part = write_safetensors(tmp_path / "part", module)
    try_load(folder, "--overlay", part).failed(2, f"{QUERY}.{kept}", "would no longer fit")


def test_an_overlay_that_changes_nothing_gets_a_warning(folder, tmp_path, load):
    write_hf(folder, Llama())
    norm = Llama().hf_tensors()[NORM]
    astray = write_safetensors(tmp_path / "astray", {f"base_model.model.{NORM}": norm})
    assert "changes no weight" in load(folder, "--overlay", astray).outcome.stderr
    fitting = write_safetensors(tmp_path / "fitting", {NORM: norm})
    assert "changes no weight" not in load(folder, "--overlay", fitting).outcome.stderr
