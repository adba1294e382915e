"""Version 1 of the saved format is what docs/saved-format.md says, and stays so."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.digests import digest_of_bytes, digests_of
from support.loading import try_load
from support.models import Llama
from support.resharding import manifest_of, reshard, verify
from support.saved import read_ranks

PINNED = Path(__file__).parents[2] / "verify" / "saved-v1"
PINNED_MODEL = Llama(heads=2, kv_heads=1, head_dim=2, ffn_multiple=2, vocabulary=5, tied=True)
PINNED_MESH = ("--tp", 2, "--pp", 2)
BOX = {"origin": [0], "shape": [1], "holders": [{"tp": 0, "at": [0]}]}
TENSOR = {"dtype": "bfloat16", "shape": [1], "stages": [0], "boxes": 0}


def pinned_tensors():
    """Each element is known from its tensor's number and its own."""
    return {
        name: ((torch.arange(t.numel()) + 1) / 4 + number).reshape(t.shape).to(t.dtype)
        for number, (name, t) in enumerate(PINNED_MODEL.hf_tensors().items())
    }


def box(origin, shape):
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


def test_pinned_folder_loads_and_verifies(load):
    assert_ranks_hold(load(PINNED, "--verify").ranks, [pinned_tensors()])
    assert verify(PINNED, "--strict")["digests_checked"] == len(pinned_tensors())


def test_pinned_folder_reads_as_the_specification_says():
    manifest, ranks, expected = manifest_of(PINNED), read_ranks(PINNED), pinned_tensors()
    assert manifest["version"] == 1
    assert manifest["tensors"].keys() == expected.keys()
    for name, entry in manifest["tensors"].items():
        assert (entry["dtype"], entry["shape"]) == ("bfloat16", list(expected[name].shape))
        boxes = manifest["box_sets"][entry["boxes"]]
        assert sum(math.prod(saved["shape"]) for saved in boxes) == expected[name].numel()
        copies = [(b, h, stage) for b in boxes for h in b["holders"] for stage in entry["stages"]]
        for saved, holder, stage in copies:
            held = ranks[stage * manifest["mesh"]["tp"] + holder["tp"]][name]
            wanted = expected[name][box(saved["origin"], saved["shape"])]
            assert torch.equal(held[box(holder["at"], saved["shape"])], wanted)
    assert manifest["digests"] == digests_of(expected)
    for file in manifest["files"]:
        assert file["digest"] == digest_of_bytes((PINNED / file["name"]).read_bytes())


def test_the_writer_still_makes_the_pinned_folder(folder, tmp_path):
    write_safetensors(folder, pinned_tensors(), PINNED_MODEL.hf_config())
    out = reshard(folder, tmp_path / "out", *PINNED_MESH)
    written, pinned = manifest_of(out), manifest_of(PINNED)
    # The pinned files have no labels, and so other digests.
    for file in [*written["files"], *pinned["files"]]:
        file.update(label=None, digest=None)
    assert written == pinned
    assert_ranks_hold(read_ranks(out), read_ranks(PINNED))


def test_labels_and_file_digests_are_as_the_specification_says(folder, tmp_path):
    write_safetensors(folder, pinned_tensors(), PINNED_MODEL.hf_config())
    out = reshard(folder, tmp_path / "out", *PINNED_MESH)
    files = manifest_of(out)["files"]
    assert len(files) == 4
    for rank, file in enumerate(files):
        data, start = (out / file["name"]).read_bytes(), f"rank {rank} part 0 "
        blanked = data.replace(file["label"].encode(), (start + "0" * 16).encode(), 1)
        assert file["label"] == start + digest_of_bytes(blanked)
        assert file["digest"] == digest_of_bytes(data)
        with safe_open(out / file["name"], "pt") as opened:
            assert opened.metadata() == {"format": "pt", "tpload": file["label"]}


def test_a_labelled_file_does_not_belong_in_the_pinned_folder(folder, tmp_path):
    out = reshard(write_hf(folder, PINNED_MODEL), tmp_path / "out", *PINNED_MESH)
    copy, name = shutil.copytree(PINNED, tmp_path / "copy"), "model-rank-1-part-0.safetensors"
    shutil.copy(out / name, copy)
    try_load(copy).failed(1, copy / name, "another save")


def test_the_documented_example():
    assert (
        digest_of_bytes(b"tpload")
        in (Path(__file__).parents[3] / "docs/saved-format.md").read_text()
    )


@pytest.mark.parametrize("layout", ["meta", "vllm"])
def test_digests_do_not_depend_on_the_layout(folder, tmp_path, layout):
    model = Llama(kv_heads=2, head_dim=6)
    out = reshard(write_hf(folder, model), tmp_path / "out", "--tp", 4, "--layout", layout)
    assert manifest_of(out)["digests"] == digests_of(model.hf_tensors())


def test_digests_of_every_width_and_stride(folder, tmp_path):
    generator = torch.Generator().manual_seed(6)
    tensors = {"scalar": torch.tensor(7), "empty": torch.zeros(0, 2, dtype=torch.int8)}
    for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64):
        noise = torch.randint(256, (4201, 37 * dtype.itemsize), generator=generator)
        whole = noise.to(torch.uint8).view(dtype)
        views = {"plain": whole, "transposed": whole.T, "column": whole[:, 3], "odd": whole[:3, :5]}
        tensors |= {f"{dtype}.{kind}": view for kind, view in views.items()}
    folder.mkdir()
    torch.save(tensors, folder / "pytorch_model.bin")
    run("load", folder, "--device", "cpu", "--verify").succeeded()
    out = reshard(folder, tmp_path / "out", "--staging", "1MiB")
    assert manifest_of(out)["digests"] == digests_of(tensors)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"version": 2}, "newer tpload"),
        ({"digests": {"a": "XYZ"}}, "hexadecimal"),
        ({"box_sets": [[BOX | {"holders": [{"tp": 0, "at": [2**63 - 1]}]}]]}, "whole number"),
        ({"box_sets": [[BOX | {"holders": BOX["holders"] * 2}]]}, "above the one before"),
        ({"tensors": {"a": TENSOR | {"stages": [1, 1]}}}, "above the one before"),
        ({"box_sets": [[BOX] * 4097], "tensors": dict.fromkeys(range(4096), TENSOR)}, "limit"),
    ],
)
def test_manifest_that_cannot_be_understood_is_refused(tmp_path, change, word):
    copy = shutil.copytree(PINNED, tmp_path / "copy")
    (copy / "tpload.json").write_text(json.dumps(manifest_of(PINNED) | change))
    run("verify", copy).failed(1, "tpload.json", word)
