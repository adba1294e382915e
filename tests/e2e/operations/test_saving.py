"""A folder written by --save is a checkpoint, and never overwrites anything."""

import json

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_meta
from support.loading import try_load
from support.models import Gpt2, Llama
from support.reference import slices
from support.saved import read_ranks


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(Llama(kv_heads=1, tied=True), (), id="repeated kv head and a tie"),
        pytest.param(Gpt2(), (), id="fused"),
        pytest.param(Llama(heads=18, kv_heads=6), ("--uneven",), id="uneven"),
        pytest.param(Llama(), ("--dp", 2), id="replicas"),
    ],
)
def test_saved_folder_loads_at_other_sizes(load, folder, model, options):
    on_four = load(write_hf(folder, model), *options, ranks=4)
    on_three = load(on_four.folder, ranks=3)
    assert_ranks_hold(on_three.ranks, slices(model.hf_tensors(), model, 3))
    assert_ranks_hold(load(on_three.folder).ranks, [model.hf_tensors()])


def test_saved_meta_folder_loads_again(load, folder):
    model = Llama()
    saved = load(write_meta(folder, model, 2, embedding_axis=1), ranks=3).folder
    assert (saved / "params.json").exists()
    assert_ranks_hold(load(saved, ranks=2).ranks, slices(model.meta_tensors(), model, 2))


def test_saved_folder_keeps_its_dtype_over_the_copied_config(load, folder):
    cast = load(write_hf(folder, Llama()), "--dtype", "fp16")
    assert_ranks_hold(load(cast.folder).ranks, cast.ranks)


def test_saved_folder_holds_manifest_config_and_tokenizer(load, folder):
    model, tokenizer_files = Llama(), ["tokenizer.json", "tokenizer_config.json", "tokenizer.model"]
    write_hf(folder, model)
    for name in tokenizer_files:
        (folder / name).write_text(json.dumps({"file": name}))
    saved = load(folder, ranks=2).folder

    for name in tokenizer_files:
        assert (saved / name).read_bytes() == (folder / name).read_bytes()
    assert json.loads((saved / "config.json").read_text()) == model.hf_config()
    manifest = json.dumps(json.loads((saved / "tpload.json").read_text()))
    assert [name for name in model.hf_tensors() if f'"{name}"' not in manifest] == []
    assert not (saved / "tpload.unfinished").exists()


def test_unfinished_folder_never_loads_and_may_be_written_again(load, folder):
    model = Llama()
    saved = load(write_hf(folder, model), ranks=3).folder
    (saved / "tpload.unfinished").touch()
    try_load(saved, ranks=2).failed(1, "tpload.unfinished")

    try_load(folder, "--save", saved, ranks=2).succeeded()
    assert not (saved / "tpload.unfinished").exists()
    assert_ranks_hold(read_ranks(saved), slices(model.hf_tensors(), model, 2))


@pytest.mark.parametrize("target", ["checkpoint", "occupied"])
def test_folder_that_holds_anything_is_refused_and_untouched(folder, tmp_path, target):
    write_hf(folder, Llama())
    target = tmp_path / target
    target.mkdir(exist_ok=True)
    (target / "notes.txt").write_text("keep me")
    before = {path.name: path.read_bytes() for path in target.iterdir()}
    try_load(folder, "--save", target, ranks=2).failed(2, target)
    assert {path.name: path.read_bytes() for path in target.iterdir()} == before


def test_saved_folder_without_one_ranks_file_is_refused(load, folder):
    saved = load(write_hf(folder, Llama()), ranks=2).folder
    (saved / "model-rank-1-part-0.safetensors").unlink()
    try_load(saved).failed(1, "model-rank-1-part-0.safetensors")
