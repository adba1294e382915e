"""How stored tensors find their rules: heads, ties, prefixes, and configs as people write them."""

import json

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.inspection import facts_of
from support.loading import try_load
from support.models import Llama, random_tensors
from support.reference import slices

MODEL = Llama(layers=1)


def classifier():
    body = MODEL.hf_tensors()
    del body["lm_head.weight"]
    return body, random_tensors({"score.weight": (3, MODEL.hidden)}, MODEL.dtype)


def write_shards(folder, body, heads):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(MODEL.hf_config()))
    for rank, held in enumerate(slices(body, MODEL, 2)):
        shard = {name: part.clone() for name, part in held.items()}
        torch.save(shard | heads[rank], folder / f"consolidated.{rank:02}.pth")
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_head_repeated_in_every_shard_counts_once(load, folder, ranks):
    body, head = classifier()
    loaded = load(write_shards(folder, body, [head, head]), ranks=ranks)
    assert_ranks_hold(loaded.ranks, [held | head for held in slices(body, MODEL, ranks)])


def test_head_sliced_over_the_shards_is_not_taken_for_copies(folder):
    body, head = classifier()
    other = {"score.weight": head["score.weight"] + 1}
    try_load(write_shards(folder, body, [head, other])).failed(1, "score.weight", "a slice")


def test_slices_of_a_head_that_begin_alike_are_not_taken_for_copies(folder):
    body, _ = classifier()
    head = torch.zeros(2**20 // (2 * MODEL.hidden), MODEL.hidden, dtype=MODEL.dtype)
    other = head.clone()
    other[-1, -1] = 1
    shards = write_shards(folder, body, [{"score.weight": head}, {"score.weight": other}])
    try_load(shards).failed(1, "score.weight", "a slice")


@pytest.mark.parametrize("prefix", ["module.", "model."])
def test_head_is_found_under_a_wrapper(folder, prefix):
    body, head = classifier()
    wrapped = {prefix + name: tensor for name, tensor in (body | head).items()}
    facts = facts_of(write_safetensors(folder, wrapped, MODEL.hf_config()))
    assert facts["missing"] == []
    assert 2 in facts["tp_sizes"]


def test_tie_stored_under_its_last_name_gives_every_name(folder):
    """safetensors' save_model keeps the name that sorts first, which is T5's decoder's."""
    config = {"model_type": "t5", "d_model": 4, "vocab_size": 6, "num_layers": 0}
    write_safetensors(folder, {"decoder.embed_tokens.weight": torch.ones(6, 4)}, config)
    [tensor] = facts_of(folder)["tensors"]
    assert tensor["name"] == "shared.weight"
    assert sorted(tensor["tied"]) == [
        f"{module}.weight" for module in ("decoder.embed_tokens", "encoder.embed_tokens", "lm_head")
    ]


def test_adapter_in_a_model_without_its_prefix_blocks_a_layout(folder):
    tensors = {name.removeprefix("model."): whole for name, whole in MODEL.hf_tensors().items()}
    tensors["layers.0.self_attn.q_proj.lora_B.weight"] = torch.ones(MODEL.hidden, 2)
    write_safetensors(folder, tensors, MODEL.hf_config())
    try_load(folder, "--layout", "meta").failed(2, "lora_B", "rearranges")


def test_absurd_number_of_layers_is_refused(folder):
    write_safetensors(folder, MODEL.hf_tensors(), MODEL.hf_config() | {"num_hidden_layers": 10**9})
    run("inspect", folder).failed(1, "config.json", "correct its sizes")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"n": {"from": "model.norm", "rotary": True}}, "no heads"),
        ({"n": {"interleave": ["model.norm"]}}, "no groups"),
        ({"stack": "extra.{two}"}, "differ in shape"),
    ],
)
def test_layout_that_cannot_be_carried_out_is_refused(folder, tmp_path, entry, cause):
    file = tmp_path / "mine.json"
    description = {
        "extends": "llama",
        "sizes": {"two": 2},
        "modules": {"extra.{two}": ["two.index + 1"]},
        "layouts": {"mine": entry},
    }
    file.write_text(json.dumps(description))
    extra = {"extra.0": torch.ones(1), "extra.1": torch.ones(2)}
    write_safetensors(folder, MODEL.hf_tensors() | extra, MODEL.hf_config())
    try_load(folder, "--model", file, "--layout", "mine").failed(2, cause)


def test_folder_saved_in_a_users_layout_keeps_the_file(load, folder, tmp_path):
    file = tmp_path / "mine.json"
    file.write_text(json.dumps({"extends": "llama", "layouts": {"mine": {"n": "model.norm"}}}))
    saved = load(write_hf(folder, MODEL), "--model", file, "--layout", "mine").folder
    file.write_text(json.dumps({"extends": "llama"}))
    assert facts_of(saved)["layout"] == "mine"
    run("inspect", saved, "--model", file).failed(2, "'mine'", "--model")


def test_endless_chain_of_sizes_is_refused(folder, tmp_path):
    sizes = {f"s{number}": f"s{number + 1}" for number in range(100)}
    file = tmp_path / "mine.json"
    file.write_text(json.dumps({"sizes": sizes, "modules": {"weight": ["s0"]}}))
    run("inspect", write_hf(folder, MODEL), "--model", file).failed(1, "simplify")


def test_index_outside_its_repeat_is_unknown(folder, tmp_path):
    file = tmp_path / "mine.json"
    file.write_text(json.dumps({"extends": "llama", "modules": {"extra": ["layers.index"]}}))
    run("inspect", write_hf(folder, MODEL), "--model", file).failed(1, "layers.index", "not given")
