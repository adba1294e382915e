"""Multi-token-prediction layers, which checkpoints may store and transformers does not build."""

import json

import pytest
import torch

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_safetensors
from support.inspection import facts_of
from support.latent_families import build, config_of, published_tensors
from support.planning import device_of, plan
from support.resharding import read_hf, reshard, verify
from support.same_model import assert_same_model
from support.saved import read_ranks

CONFIG = config_of("deepseek_v3")
MTP = "model.layers.2."


@pytest.fixture(scope="module")
def tensors():
    return published_tensors("deepseek_v3")


def without(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


@pytest.mark.parametrize("declared", [1, 0])
def test_reshard_keeps_and_splits_it(tensors, declared, folder, tmp_path):
    write_safetensors(folder, tensors, CONFIG | {"num_nextn_predict_layers": declared})
    split = reshard(folder, tmp_path / "split", "--tp", 2)
    axes = {"self_attn.o_proj": 1, "mlp.experts.3.up_proj": 0, "shared_head.head": 0}
    for rank, held in enumerate(read_ranks(split)):
        for module, axis in axes.items():
            name = f"{MTP}{module}.weight"
            assert torch.equal(held[name], tensors[name].chunk(2, axis)[rank])
    assert_ranks_hold([read_hf(reshard(split, tmp_path / "merged", "--to", "hf"))], [tensors])


def test_verify_sees_it(tensors, folder, tmp_path):
    write_safetensors(folder, tensors, CONFIG)
    name = f"{MTP}eh_proj.weight"
    changed = write_safetensors(tmp_path / "changed", tensors | {name: tensors[name] + 1}, CONFIG)
    assert [error["tensor"] for error in verify(folder, changed)["errors"]] == [name]
    dropped = write_safetensors(tmp_path / "dropped", without(tensors, MTP), CONFIG)
    assert name in [error["tensor"] for error in verify(folder, dropped)["errors"]]


def test_only_a_part_of_it_is_incomplete(tensors, folder):
    def missing_without(*prefixes):
        return facts_of(write_safetensors(folder, without(tensors, *prefixes), CONFIG))["missing"]

    assert missing_without(MTP) == []
    assert missing_without(f"{MTP}embed_tokens", f"{MTP}shared_head.head") == []
    attention = [name for name in tensors if name.startswith(f"{MTP}self_attn")]
    assert sorted(missing_without(f"{MTP}self_attn")) == sorted(attention)


@pytest.mark.parametrize("layout", ["hf", "deepseek"])
def test_it_joins_the_last_stage_and_moves_no_layer(tensors, layout, folder, tmp_path):
    options = ("--pp", 2, "--layout", layout)
    bare = plan(write_safetensors(tmp_path / "bare", without(tensors, MTP), CONFIG), *options)
    full = plan(write_safetensors(folder, tensors, CONFIG), *options)
    added = byte_count(tensors) - byte_count(without(tensors, MTP))
    assert not any("layers.2" in module for module in bare["device_map"])
    first, last = (rank["bytes_placed"] for rank in bare["ranks"])
    assert [rank["bytes_placed"] for rank in full["ranks"]] == [first, last + added]
    assert plan(folder / "config.json", *options)["ranks"] == full["ranks"]


def test_a_map_need_not_name_it(tensors, folder):
    given = {"model.embed_tokens": 0, "model.layers.0": 0}
    given |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), 1)
    planned = plan(
        write_safetensors(folder, tensors, CONFIG), "--pp", 2, "--device-map", json.dumps(given)
    )
    in_first = {
        name: each for name, each in without(tensors, MTP).items() if not device_of(name, given)
    }
    assert planned["ranks"][0]["bytes_placed"] == byte_count(in_first)


def test_a_model_without_it_loads_as_in_transformers(tensors, folder, tmp_path):
    import tpload

    write_safetensors(folder, tensors, CONFIG)
    model = build(CONFIG)
    expected = type(model).from_pretrained(folder)
    assert_same_model(tpload.from_pretrained(folder), expected)
    for tensor in model.state_dict().values():
        tensor.zero_()
    tpload.load_into(model, reshard(folder, tmp_path / "split", "--tp", 2), verify=True)
    assert_ranks_hold([model.state_dict()], [expected.state_dict()])


def test_a_model_with_it_is_given_it(tensors, folder):
    import tpload

    write_safetensors(folder, tensors, CONFIG)
    slots = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    tpload.load_into(slots, folder)
    assert_ranks_hold([slots], [tensors])
    with pytest.raises(tpload.RequestError, match=r"unexpected.*eh_proj"):
        tpload.load_into(without(slots, f"{MTP}eh_proj"), folder)
