"""Which weights a folder stands for, and the mess that lies around them."""

import json
import os
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import run
from support.inspection import facts_of, files_read
from support.models import Llama
from support.reference import slices

MODEL = Llama(heads=4, kv_heads=2)
INDEX = "model.safetensors.index.json"


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def write_indexed(folder, index, part_pattern, save):
    weight_map, items = {}, list(MODEL.hf_tensors().items())
    for number in (1, 2):
        name, tensors = part_pattern.format(f"{number:05}-of-00002"), dict(items[number - 1 :: 2])
        save(tensors, folder / name)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / index).write_text(json.dumps({"weight_map": weight_map}))
    return sorted(set(weight_map.values()))


def test_one_set_is_read_and_each_other_can_be_chosen(load, folder):
    write_hf(folder, MODEL, files=3)
    (folder / "params.json").write_text(json.dumps(MODEL.meta_params()))
    save_file(MODEL.meta_tensors(), folder / "consolidated.safetensors")
    save_file({"lora_A.weight": torch.ones(2, 16)}, folder / "adapter_model.safetensors")
    for name in ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"]:
        torch.save({"step": torch.ones(1)}, folder / name)
    for name in ["._model.safetensors", "flax_model.msgpack.index.json"]:
        (folder / name).write_text("{}")
    others = {name: [name] for name in ["consolidated.safetensors", "adapter_model.safetensors"]}
    for index, parts, save in [
        ("model.safetensors.index.fp16.json", "model.fp16-{}.safetensors", save_file),
        ("pytorch_model.bin.index.json", "pytorch_model-{}.bin", torch.save),
    ]:
        others[index] = write_indexed(folder, index, parts, save)

    assert files_read(folder) == [f"model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(facts_of(folder)["other_sets"]) == sorted(others)
    assert {name: files_read(folder / name) for name in others} == others
    loaded = load(folder / "pytorch_model.bin.index.json", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 2))


def test_order_of_preference(folder):
    write_meta(write_hf(folder, MODEL), MODEL, 1)
    torch.save(MODEL.hf_tensors(), folder / "pytorch_model.bin")
    save_file(MODEL.meta_tensors(), folder / "consolidated.safetensors")
    save_file(MODEL.hf_tensors(), folder / "model.fp16.safetensors")
    for name in [
        "model.safetensors",
        "pytorch_model.bin",
        "consolidated.00.pth",
        "consolidated.safetensors",
        "model.fp16.safetensors",
    ]:
        assert files_read(folder) == [name]
        (folder / name).unlink()
    run("inspect", folder).failed(1, "no checkpoint", "config.json")


def test_unconventional_names_need_a_choice(tmp_path):
    for name in ["epoch-1.pt", "epoch-2.pt"]:
        torch.save(MODEL.hf_tensors(), tmp_path / name)
    run("inspect", tmp_path).failed(2, "epoch-1.pt", "epoch-2.pt")


def test_empty_folder(tmp_path):
    run("inspect", tmp_path).failed(1, "model.safetensors", "empty")


def test_config_may_name_the_weights(folder):
    config = write_hf(folder, MODEL) / "config.json"
    edit_json(config, lambda it: it.update(transformers_weights="tuned.safetensors"))
    run("inspect", folder).failed(1, "config.json", "tuned.safetensors", "missing")
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    assert files_read(folder) == ["tuned.safetensors"]
    assert files_read(folder / "model.safetensors") == ["model.safetensors"]
    edit_json(config, lambda it: it.update(transformers_weights="../tuned.safetensors"))
    run("inspect", folder).failed(1, "config.json", "outside")


def test_parts_load_without_their_index_if_all_are_there(load, folder):
    (write_hf(folder, MODEL, files=12) / INDEX).unlink()
    assert files_read(folder) == [f"model-{n:05}-of-00012.safetensors" for n in range(1, 13)]
    assert_ranks_hold(load(folder).ranks, [MODEL.hf_tensors()])
    for name in ["model-00012-of-00012.safetensors", "model-00001-of-00012.safetensors"]:
        (folder / name).unlink()
        run("inspect", folder).failed(1, name, "missing")


def test_index_that_omits_a_whole_file(load, folder):
    def omit(index):
        index["weight_map"] = {t: f for t, f in index["weight_map"].items() if "00002-" not in f}

    edit_json(write_hf(folder, MODEL, files=3) / INDEX, omit)
    assert_ranks_hold(load(folder).ranks, [MODEL.hf_tensors()])


def test_index_settles_which_copy_counts(load, folder):
    name = "model.embed_tokens.weight"
    other = write_hf(folder, MODEL, files=2) / "model-00002-of-00002.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(other).items()}
    save_file(tensors | {name: MODEL.hf_tensors()[name] + 1}, other)
    (folder / "model-00001-of-00005.safetensors").write_text("left by an earlier save")
    assert_ranks_hold(load(folder).ranks, [MODEL.hf_tensors()])
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))
    run("inspect", folder).failed(1, name, "both")


def test_cache_snapshot_by_path_and_by_model_id(load, tmp_path):
    repository = tmp_path / "hub" / "models--org--tiny"
    snapshot = write_hf(repository / "snapshots" / "0a1b", MODEL, files=2)
    for name in ["blobs", "refs"]:
        (repository / name).mkdir()
    (repository / "refs" / "main").write_text("0a1b")
    for number, path in enumerate(sorted(snapshot.iterdir())):
        path.rename(repository / "blobs" / f"b10b{number}")
        path.symlink_to(f"../../blobs/b10b{number}")
    assert_ranks_hold(load(snapshot, ranks=2).ranks, slices(MODEL.hf_tensors(), MODEL, 2))

    cache = {"rank_environment": lambda rank: {"HF_HUB_CACHE": tmp_path / "hub"}}
    assert str(snapshot) in run("inspect", "org/tiny", **cache).succeeded().stdout
    (repository / "blobs" / "b10b0").unlink()
    run("inspect", "org/tiny", **cache).failed(1, "config.json", "b10b0")


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"HF_HOME": "~/hf"},
        {"HF_HOME": "$SCRATCH/hf"},
        {"HF_HOME": "${SCRATCH}s/$NOT_SET/${NOT_SET}/it's $/${"},
        {"HF_HOME": "$NESTED/hf", "NESTED": "~/nested"},
        {"HF_HOME": "~no-such-user/hf"},
        {"HF_HOME": "~/unused", "HF_HUB_CACHE": "~/$BLANK/models", "BLANK": ""},
        {"HUGGINGFACE_HUB_CACHE": "$SCRATCH"},
        {"XDG_CACHE_HOME": "~/caches"},
    ],
    ids=str,
)
def test_the_cache_is_where_huggingface_hub_has_it(tmp_path, monkeypatch, variables):
    from huggingface_hub import constants

    for name in ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name, raising=False)
    places = {"HOME": tmp_path / "home", "SCRATCH": tmp_path / "a scratch"}
    for name, value in (places | variables).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    cache = (tmp_path / runpy.run_path(constants.__file__)["HF_HUB_CACHE"]).resolve()
    assert cache.is_relative_to(tmp_path)
    write_hf(cache / "models--org--tiny" / "snapshots" / "0a1b", MODEL)
    assert "0a1b" in run("inspect", "org/tiny@0a1b").succeeded().stdout


def test_loading_writes_nothing_into_a_read_only_folder(load, folder):
    write_hf(folder, MODEL, files=2)
    os.utime(folder, ns=(0, 0))  # Root may write anyway, and that would show here.
    folder.chmod(0o555)
    assert_ranks_hold(load(folder).ranks, [MODEL.hf_tensors()])
    assert folder.stat().st_mtime_ns == 0
    folder.chmod(0o755)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    clean = facts_of(write_hf(folder, MODEL, files=2))
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert facts_of(folder) == clean


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
    ids=["ddp", "compiled", "wrapped layer", "base model"],
)
def test_rules_match_under_wrappers(load, folder, rename):
    def renamed(tensors):
        return {rename(name): tensor for name, tensor in tensors.items()}

    write_safetensors(folder, renamed(MODEL.hf_tensors()), MODEL.hf_config())
    expected = [renamed(held) for held in slices(MODEL.hf_tensors(), MODEL, 2)]
    assert_ranks_hold(load(folder, ranks=2).ranks, expected)


def test_clash_of_names(folder):
    twin = {"module.model.norm.weight": torch.ones(MODEL.hidden)}
    write_safetensors(folder, MODEL.hf_tensors() | twin, MODEL.hf_config())
    run("inspect", folder).failed(1, "'model.norm.weight'", "'module.model.norm.weight'")


def test_servers_reply_in_place_of_the_weights(folder):
    (write_hf(folder, MODEL) / "model.safetensors").write_text("Entry not found")
    run("inspect", folder).failed(1, "model.safetensors", "Entry not found", "download")
