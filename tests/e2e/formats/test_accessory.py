"""LLaMA2-Accessory's formats, and checkpoints that are applied in order."""

import json

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import META_AXES, meta_shards, write_meta
from support.command import run
from support.gloo import on_gloo_ranks
from support.inspection import facts_of
from support.loading import try_load
from support.models import Llama
from support.reference import slices

MODEL = Llama(heads=12, kv_heads=12, vocabulary=48, layers=1)


def prefixed(tensors):
    return {f"llma.{name}": tensor for name, tensor in tensors.items()}


def write_consolidated(folder, count, kind="model", change=lambda shard: shard):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODEL.meta_params()))
    for number, shard in enumerate(meta_shards(MODEL, count, embedding_axis=1)):
        stem = f"consolidated.{number:02}-of-{count:02}"
        torch.save({"model": prefixed(change(shard))}, folder / f"{stem}.{kind}.pth")
        torch.save({"state": {0: torch.ones(2)}}, folder / f"{stem}.optimizer.pth")
        torch.save({"epoch": 1}, folder / f"{stem}.other.pth")
    return folder


def scaled(factor, only=""):
    return lambda tensors: {name: t * factor for name, t in tensors.items() if only in name}


def test_consolidated_loads_at_another_size(load, folder):
    facts = facts_of(write_consolidated(folder, 2))
    assert (facts["format"], facts["shards"], facts["other_sets"]) == ("consolidated", 2, [])
    assert_ranks_hold(load(folder, ranks=3).ranks, slices(prefixed(MODEL.meta_tensors()), MODEL, 3))


@pytest.mark.parametrize("lost", [0, 2])
def test_missing_shard_is_named(folder, lost):
    path = write_consolidated(folder, 3) / f"consolidated.{lost:02}-of-03.model.pth"
    path.unlink()
    run("inspect", folder).failed(1, path.name, "missing")


def test_two_formats_in_a_folder_need_a_choice(folder):
    write_meta(write_consolidated(folder, 2), MODEL, 3)
    run("inspect", folder).failed(2, "consolidated.00.pth", "consolidated.00-of-02.model.pth")
    assert facts_of(folder / "consolidated.00.pth")["shards"] == 3


def test_diff_cannot_come_first(folder):
    try_load(write_consolidated(folder, 2, "model-diff")).failed(2, "--overlay")


@pytest.mark.parametrize("exchange", ["always", "never"])
def test_checkpoints_apply_in_order(load, folder, tmp_path, exchange):
    tuned, first, second = scaled(3, "wq"), scaled(0.013), scaled(-0.007, "attention")
    overlays = [
        write_consolidated(tmp_path / "tuned", 1, "model", tuned),
        write_consolidated(tmp_path / "first", 4, "model-diff", first),
        write_consolidated(tmp_path / "second", 3, "model-diff", second),
    ]
    base = MODEL.meta_tensors()
    sums = {name: tensor.float() for name, tensor in (base | tuned(base)).items()}
    for name, difference in [*first(base).items(), *second(base).items()]:
        sums[name] += difference
    options = [word for path in overlays for word in ("--overlay", path)]
    loaded = load(write_meta(folder, MODEL, 2), *options, "--exchange", exchange, ranks=3)
    assert_ranks_hold(loaded.ranks, slices(sums, MODEL, 3, dtype=MODEL.dtype))


def save_with_fairscale(parallel, folder):
    parallel.initialize_model_parallel(2, model_parallel_backend="gloo")
    state = {}
    for name, whole in MODEL.meta_tensors().items():
        rows, columns = whole.shape[0], whole.shape[-1]
        # Its layers initialise the whole weight, and then keep their own part of it.
        fill = {"init_method": lambda weight, whole=whole: weight.copy_(whole)}
        axis = META_AXES.get(name.split(".")[-2])
        if name.startswith("tok_embeddings"):
            state[name] = parallel.layers.ParallelEmbedding(rows, columns, **fill).weight
        elif axis is None:
            state[name] = whole
        else:
            kind = [parallel.layers.ColumnParallelLinear, parallel.layers.RowParallelLinear][axis]
            state[name] = kind(columns, rows, bias=False, **fill).weight
    rank = parallel.get_model_parallel_rank()
    torch.save(state, folder / f"consolidated.{rank:02}.pth")
    torch.save({"model": prefixed(state)}, folder / f"consolidated.{rank:02}-of-02.model.pth")


@pytest.mark.long
def test_shards_of_fairscales_layers(load, tmp_path):
    parallel = pytest.importorskip("fairscale.nn.model_parallel")
    on_gloo_ranks(2, save_with_fairscale, parallel, tmp_path)
    (tmp_path / "params.json").write_text(json.dumps(MODEL.meta_params()))
    whole = MODEL.meta_tensors()
    for name, expected in [("00", whole), ("00-of-02.model", prefixed(whole))]:
        loaded = load(tmp_path / f"consolidated.{name}.pth", "--dtype", "bf16", ranks=3)
        assert_ranks_hold(loaded.ranks, slices(expected, MODEL, 3))
