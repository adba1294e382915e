"""Folders that torch.distributed.checkpoint writes, on real gloo ranks."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support.bits import assert_ranks_hold, byte_count
from support.command import run
from support.gloo import on_gloo_ranks
from support.inspection import facts_of
from support.loading import try_load
from support.megatron import llama_args, stage_state
from support.models import Llama
from support.reference import slices

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MODEL = Llama(heads=12, kv_heads=6, vocabulary=35, layers=1)


def save_on_a_grid(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    model = {
        name: distribute_tensor(whole, mesh, [Shard(0), Shard(whole.ndim - 1)], src_data_rank=None)
        for name, whole in MODEL.hf_tensors().items()
    }
    moments = {name: {"exp_avg": tensor, "step": torch.tensor(7)} for name, tensor in model.items()}
    dcp.save(
        {"app": {"model": model, "optim": {"state": moments}}, "epoch": 3}, checkpoint_id=folder
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    on_gloo_ranks(4, save_on_a_grid, folder)
    (folder / "config.json").write_text(json.dumps(MODEL.hf_config()))
    return folder


@pytest.fixture
def saved(original, folder):
    return shutil.copytree(original, folder)


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(("ranks", "exchange"), [(2, "never"), (3, "always")])
def test_uneven_boxes_load_at_another_size(load, saved, ranks, exchange):
    loaded = load(saved, "--exchange", exchange, ranks=ranks)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, ranks))


def test_optimizer_state_is_listed_and_not_read(load, saved):
    assert load(saved).report["bytes_read"] == byte_count(MODEL.hf_tensors())
    facts = facts_of(saved / ".metadata")
    assert facts["format"] == "dcp"
    assert {"epoch", "app.optim.state.lm_head.weight.exp_avg"} <= set(facts["skipped"])


@pytest.mark.parametrize(
    "nest",
    [
        lambda model: model,
        lambda model: model | {"optimizer": {"m": torch.ones(2)}},
        lambda model: {"model": model, "ema": model, "step": torch.tensor(1)},
    ],
    ids=["flat", "flat with optimizer", "under model"],
)
def test_nesting_and_odd_tensors(load, folder, nest):
    model = {
        "model.transposed": torch.arange(12.0).reshape(3, 4).t(),
        "scalar": torch.tensor(5),
        "empty": torch.ones(0, 3),
        "fp8": torch.arange(6.0).to(torch.float8_e4m3fn),
    }
    dcp.save(nest(model), checkpoint_id=folder, no_dist=True)
    assert_ranks_hold(load(folder).ranks, [model])


def test_every_bad_data_file_is_listed(saved):
    (saved / "__1_0.distcp").unlink()
    os.truncate(saved / "__2_0.distcp", 1000)
    try_load(saved, ranks=2).failed(1, "__1_0.distcp", "__2_0.distcp", "cut short", 1000)


def test_data_file_of_another_rank(saved):
    shutil.copy(saved / "__0_0.distcp", saved / "__3_0.distcp")
    run("inspect", saved).failed(1, "__3_0.distcp", "tensor")


def test_hidden_metadata_left_behind(saved):
    (saved / ".metadata").unlink()
    run("inspect", saved).failed(1, ".metadata", "hidden")


def test_chunks_that_leave_a_hole(saved):
    name = "app.model.lm_head.weight"
    edit_metadata(saved, lambda metadata: metadata.state_dict_metadata[name].chunks.pop())
    run("inspect", saved).failed(1, name, "elements")


@pytest.mark.parametrize(
    ("field", "value", "word"),
    [("transform_descriptors", ["stream.zstd/1"], "zstd"), ("relative_path", "../x", "../x")],
)
def test_records_that_cannot_be_read_in_place(saved, field, value, word):
    def edit(metadata):
        for place in metadata.storage_data.values():
            setattr(place, field, value)

    edit_metadata(saved, edit)
    run("inspect", saved).failed(1, ".metadata", word)


@pytest.mark.parametrize("args_file", ["common.pt", "among the data"])
def test_megatrons_stacked_layers(load, folder, args_file):
    model = Llama(heads=8, kv_heads=4, layers=3)
    args = llama_args(model, 1, 1)
    state = stage_state(model.hf_tensors(), range(3), args, 0)
    for name in [name for name in state if ".layers.0." in name]:
        layers = [state.pop(name.replace(".0.", f".{layer}.")) for layer in range(3)]
        state[name.replace(".0.", ".")] = torch.stack(layers)
    common = {"args": args, "checkpoint_version": 3.0}
    if args_file != "common.pt":
        state["common_state/shard_0_1"] = [common]
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(state, checkpoint_id=folder, planner=planner, no_dist=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    if args_file == "common.pt":
        torch.save(common, folder / "common.pt")
    loaded = load(folder, "--layout", "hf", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 2))


def save_in_every_other_way(root):
    """Each slice is on two ranks."""
    mesh = init_device_mesh("cpu", (2, 2))
    model = {
        name: distribute_tensor(whole, mesh, [Replicate(), Shard(-1)], src_data_rank=None)
        for name, whole in MODEL.hf_tensors().items()
    }
    state = {"model": model, "epoch": 3}
    serialised = dcp.FileSystemWriter(
        root / "safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state, storage_writer=serialised)
    dcp.save(state, checkpoint_id=root / "apart", use_collectives=False)
    parts = {name: 1 + index % 2 for index, name in enumerate(model)}
    sliced = dcp.HuggingFaceStorageWriter(str(root / "sliced"), parts, save_distributed=True)
    dcp.save(model, storage_writer=sliced)


@pytest.fixture(scope="module")
def other_originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    on_gloo_ranks(4, save_in_every_other_way, root)
    return root


@pytest.fixture
def saved_as(other_originals, folder):
    return lambda way: shutil.copytree(other_originals / way, folder)


@pytest.mark.parametrize("way", ["safetensors", "apart", "sliced"])
def test_every_way_of_saving_loads_whole_and_split(load, saved_as, way):
    saved = saved_as(way)
    loaded = load(saved)
    assert_ranks_hold(loaded.ranks, [MODEL.hf_tensors()])
    assert loaded.report["bytes_read"] == byte_count(MODEL.hf_tensors())
    (saved / "config.json").write_text(json.dumps(MODEL.hf_config()))
    assert_ranks_hold(load(saved, ranks=3).ranks, slices(MODEL.hf_tensors(), MODEL, 3))


def test_safetensors_of_another_rank_are_refused(saved_as):
    saved = saved_as("safetensors")
    shutil.copy(saved / "__0_0.distcp", saved / "__1_0.distcp")
    run("inspect", saved).failed(1, "__1_0.distcp")


def test_a_rank_that_saved_apart_must_have_its_metadata(saved_as):
    saved = saved_as("apart")
    (saved / "__3.metadata").unlink()
    run("inspect", saved).failed(1, "__3.metadata", "missing")


def test_one_ranks_slices_never_pass_for_the_whole(saved_as, tmp_path):
    saved = saved_as("sliced")
    first, *_, last = sorted(saved.iterdir())
    run("inspect", first).failed(2, first.name, "pass its folder")
    run("inspect", shutil.copy(last, tmp_path / "model.safetensors")).failed(1, "only the part of")
    for path in saved.glob("shard-0000[234]-*"):
        path.unlink()
    run("inspect", saved).failed(1, first.name, "may hold only slices")
    (saved / "config.json").write_text(json.dumps(MODEL.hf_config()))
    run("inspect", saved).failed(1, "tensor")


def test_a_lost_part_of_the_slices_is_named(saved_as):
    saved = saved_as("sliced")
    for path in saved.glob("*-model-00002-*"):
        path.unlink()
    run("inspect", saved).failed(1, "part 2 of 2")
