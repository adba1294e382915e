"""A user's own --model file: what it can change, and how its mistakes are reported."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.loading import try_load
from support.models import Llama, random_tensors
from support.reference import slices

ROOT = Path(__file__).parents[3]


@pytest.fixture
def model_file(tmp_path):
    def write(content):
        file = tmp_path / "mine.json"
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    return write


def documented_files():
    page = (ROOT / "docs" / "adding-a-model.md").read_text()
    return re.findall(r"```json\n(\{\n.*?)```", page, re.DOTALL)


def test_relative_is_a_few_lines(load, folder, model_file):
    model = Llama()
    scales = random_tensors(
        {f"model.layers.{n}.self_attn.head_scale": (model.heads,) for n in range(2)}, model.dtype
    )
    write_safetensors(
        folder, model.hf_tensors() | scales, model.hf_config() | {"model_type": "mine"}
    )
    try_load(folder, ranks=2).failed(2, "'mine'", "--model", "adding-a-model.md")
    expected = slices(model.hf_tensors(), model, 2)
    for rank, held in enumerate(expected):
        held |= {name: whole.chunk(2)[rank] for name, whole in scales.items()}
    loaded = load(folder, "--model", model_file(documented_files()[0]), ranks=2)
    assert_ranks_hold(loaded.ranks, expected)


def test_model_described_from_scratch(load, folder, model_file):
    shapes = {"embed.weight": (10, 6), "blocks.0.up.weight": (8, 6), "blocks.0.down.weight": (6, 8)}
    tensors = random_tensors(shapes, torch.float32)
    write_safetensors(folder, tensors, {"depth": 1, "width": 6, "inner": 8, "tokens": 10})
    expected = [
        {name: whole.chunk(2, int("down" in name))[rank] for name, whole in tensors.items()}
        for rank in range(2)
    ]
    loaded = load(folder, "--model", model_file(documented_files()[1]), ranks=2)
    assert_ranks_hold(loaded.ranks, expected)


def test_fused_order_can_be_overridden(load, folder, model_file):
    """One export stacks Q, K and V; another has them by KV group, under the same config."""
    model = Llama(heads=8, kv_heads=4, layers=1)
    tensors = model.hf_tensors()
    q, k, v = (tensors[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv")
    name = "model.layers.0.self_attn.qkv_proj.weight"
    config = model.hf_config() | {"model_type": "phi3"}

    def in_runs(count):
        runs = zip(q.chunk(count), k.chunk(count), v.chunk(count), strict=True)
        return [torch.cat(parts) for parts in runs]

    write_safetensors(folder, {name: torch.cat(in_runs(1))}, config)
    assert_ranks_hold(load(folder, ranks=2).ranks, [{name: part} for part in in_runs(2)])
    assert "query | key_value | key_value" in run("plan", folder, "--tp", 2).succeeded().stdout

    write_safetensors(folder, {name: torch.cat(in_runs(4))}, config)
    loaded = load(folder, "--model", model_file(documented_files()[2]), ranks=2)
    expected = [{name: torch.cat(in_runs(4)[first : first + 2])} for first in (0, 2)]
    assert_ranks_hold(loaded.ranks, expected)

    # The saved folder is cut by the same rule, though nobody names the file again.
    assert_ranks_hold(load(loaded.folder, ranks=4).ranks, [{name: part} for part in in_runs(4)])


def test_shapes_may_differ_by_layer(load, folder, model_file):
    tensors = random_tensors({"0.weight": (4,), "1.weight": (8,)}, torch.float32)
    file = model_file(
        {
            "sizes": {"layers": 2, "width": "4 * (layers.index + 1)"},
            "splits": {"rows": {"kind": "rows", "count": "width"}},
            "modules": {"{layers}.weight": ["rows"]},
        }
    )
    loaded = load(write_safetensors(folder, tensors), "--model", file, ranks=2)
    expected = [{name: whole.chunk(2)[rank] for name, whole in tensors.items()} for rank in (0, 1)]
    assert_ranks_hold(loaded.ranks, expected)


def test_sizes_read_letters_and_members(load, folder, model_file):
    tensors = random_tensors({"0.weight": (4,), "1.weight": (8,)}, torch.float32)
    config = {"pattern": "M*", "by_layer": {"01": {"width": 8}, "10": {"width": 2}}}
    sizes = {
        "layers": "length(letters(pattern))",
        "width": "item(item(by_layer, layers.index), 'width') ?? 4",
    }
    file = model_file({"sizes": sizes, "modules": {"{layers}.weight": ["width"]}})
    loaded = load(write_safetensors(folder, tensors, config), "--model", file, ranks=2)
    assert_ranks_hold(loaded.ranks, [tensors, tensors])


def test_part_may_be_one_module_of_an_architecture(load, folder, model_file):
    def with_module(module):
        part = {"model_type": "'llama'", "config": "inner", "module": module}
        return model_file({"parts": {"text": part}, "modules": {"body": {"@parts": ["text"]}}})

    def body(tensors):
        return {"body" + name[5:]: x for name, x in tensors.items() if name.startswith("model.")}

    model = Llama(layers=1)
    write_safetensors(folder, body(model.hf_tensors()), {"inner": model.hf_config()})
    expected = [body(held) for held in slices(model.hf_tensors(), model, 2)]
    assert_ranks_hold(load(folder, "--model", with_module("model"), ranks=2).ranks, expected)
    run("inspect", folder, "--model", with_module("trunk")).failed(2, "'llama'", "'trunk'")


def test_file_can_keep_a_module_as_stored(load, folder, model_file):
    write_hf(folder, Llama(layers=1))
    file = model_file({"extends": "llama", "keep_stored": ["model.norm"]})
    [held] = load(folder, "--model", file, "--dtype", "fp16").ranks
    assert [name for name in held if held[name].dtype != torch.float16] == ["model.norm.weight"]


def test_mistake_is_named_by_its_key(folder, model_file):
    write_hf(folder, Llama(layers=1))
    file = model_file({"extends": "lama"})
    run("inspect", folder, "--model", file).failed(2, file, "extends", "'llama'")


def test_docs_list_the_families_of_the_files():
    page = (ROOT / "docs" / "architectures.md").read_text()
    script = runpy.run_path(str(ROOT / "docs" / "list_families.py"))
    assert page == script["page_with_tables"](), "run docs/list_families.py"
    files = [json.loads(path.read_text()) for path in (ROOT / "configs").glob("**/*.json")]
    types = [kind for file in files for kind in file.get("model_types", [])]
    assert len(set(types)) == len(types) > 0
    assert [kind for kind in types if f"`{kind}`" not in page] == []
