"""A name in a checkpoint leads to no other folder, and cannot drive a terminal."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.loading import try_load
from support.models import Llama

MODEL = Llama()
CONTROLS = "\x1b\x07\x7f\x9b\u202e"
NAME = f"evil{CONTROLS}\nforged"


def shown(*arguments):
    """All that a command prints, which must be harmless."""
    outcome = run(*arguments)
    text = outcome.stdout + outcome.stderr
    assert outcome.status in (0, 1, 2), text
    assert not set(text) & set(CONTROLS), ascii(text)
    assert "\nforged" not in text
    return text


def every_command(checkpoint, other, scratch):
    cpu, on_disk = ("--device", "cpu"), ("--device-map", '{"": "disk"}', "--offload-dir", scratch)
    commands = [
        *([name, checkpoint, *form] for name in ("inspect", "plan") for form in ([], ["--json"])),
        ["plan", checkpoint, "--tp", 2],
        ["plan", checkpoint, "--device-map", "auto", "--max-memory", "0=100KB,cpu=1GB"],
        ["plan", checkpoint, "--keep-fp32", "evil"],
        ["load", checkpoint, *cpu, "--dtype", "fp16"],
        ["load", checkpoint, *cpu, *on_disk],
        ["load", other, *cpu, "--overlay", checkpoint],
        ["reshard", checkpoint, scratch / "meta", "--to", "meta"],
        ["reshard", checkpoint, scratch / "ranks"],
        ["verify", checkpoint],
        ["verify", checkpoint, other],
        ["verify", checkpoint, other, "--json"],
    ]
    return [shown(*command) for command in commands]


@pytest.mark.parametrize(
    "config",
    [None, MODEL.hf_config(), {"model_type": NAME}, MODEL.hf_config() | {"hidden_size": NAME}],
    ids=["no config", "llama", "unknown type", "bad size"],
)
def test_names_are_escaped(folder, tmp_path, config):
    odd = {f"{NAME}.weight": torch.tensor([7e4]), f"{NAME}.bias": torch.tensor([torch.nan])}
    checkpoint = write_safetensors(folder / NAME, MODEL.hf_tensors() | odd, config)
    torch.save({NAME: 1}, checkpoint / f"{NAME}.pt")
    texts = every_command(checkpoint, write_hf(tmp_path / "other", MODEL), tmp_path)
    assert "evil\\x1b\\x07\\x7f\\xc2\\x9b\\xe2\\x80\\xae\\x0aforged" in texts[0]


def test_json_output_keeps_the_name(folder):
    write_safetensors(folder, {NAME: torch.ones(1)})
    assert json.loads(shown("inspect", folder, "--json"))["tensors"][0]["name"] == NAME


@pytest.mark.parametrize("name", ["../escaped", "{tmp}/escaped", "a\0b", "n" * 300])
def test_a_tensors_name_is_no_path(folder, tmp_path, name):
    write_safetensors(folder, {name.format(tmp=tmp_path): torch.ones(1)})
    options = "--device-map", '{"": "disk"}', "--offload-dir", tmp_path / "offload"
    try_load(folder, *options).failed(2, "disk")
    assert not list(tmp_path.rglob("*.dat"))


def name_in_index(folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))


def name_in_manifest(folder, file):
    source = write_safetensors(folder.parent / "source", {"a": torch.ones(1)})
    run("reshard", source, folder).succeeded()
    manifest = json.loads((folder / "tpload.json").read_text())
    manifest["files"][0]["name"] = file
    (folder / "tpload.json").write_text(json.dumps(manifest))


def edit_dcp_records(folder, tensors, edit):
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    for record in metadata.storage_data.values():
        edit(record)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def name_in_dcp(folder, file):
    edit_dcp_records(folder, {"a": torch.ones(1)}, lambda it: setattr(it, "relative_path", file))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name_in", [name_in_index, name_in_manifest, name_in_dcp])
@pytest.mark.parametrize("way", ["..", "inner/../..", "{tmp}"])
def test_no_file_names_one_outside_its_folder(folder, tmp_path, name_in, way):
    write_safetensors(tmp_path, {"a": torch.ones(1)})
    folder.mkdir()
    file = f"{way.format(tmp=tmp_path)}/model.safetensors"
    name_in(folder, file)
    (folder / "inner").mkdir()
    run("inspect", folder).failed(1, f"names the file '{file}'")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_two_chunks_cannot_name_the_same_bytes(folder):
    tensors = {"a": torch.ones(4), "b": torch.zeros(4)}
    edit_dcp_records(folder, tensors, lambda record: setattr(record, "offset", 0))
    run("inspect", folder).failed(1, ".distcp", "overlap")
