"""--overlay with full checkpoints; the format tests cover diffs."""

import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.loading import try_load
from support.models import Llama
from support.reference import slices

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
