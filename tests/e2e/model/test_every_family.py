"""Every built-in family that generates text, against transformers' shards and vLLM's.

A sample runs always, and all with --long. `-k 'olmo or glm'` names some.
"""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch

from support.bits import assert_ranks_hold
from support.command import run
from support.inspection import facts_of
from support.outside_splits import (
    assert_ranks_add_up,
    split_names,
    transformers_holdings,
    vocabulary_names,
)
from support.planning import plan
from support.programs import ROOT
from support.resharding import read_hf, reshard
from support.saved import read_ranks
from support.shards import VllmCannotLoadError, assert_held_alike, our_holdings, tag, vllm_holdings
from support.tiny_families import CUT_WRONGLY_BY_TRANSFORMERS, HEADS, logits_of, tiny_model


def types_in(folder):
    files = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return {kind: file for file in files for kind in file.get("model_types", ())}


DESCRIBED = types_in(ROOT / "configs" / "described")
FAMILIES = sorted((DESCRIBED | types_in(ROOT / "configs")).keys() & HEADS.keys())
SAMPLE = ("qwen2_moe", "glm4")

# The others may hold whole what vLLM splits, or the reverse.
AS_IN_VLLM = (
    *("cohere2", "glm4", "granite", "granitemoe", "ministral", "ministral3"),
    *("olmo2", "olmo3", "qwen2_moe", "starcoder2"),
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(
    scope="module",
    params=[pytest.param(f, marks=() if f in SAMPLE else pytest.mark.long) for f in FAMILIES],
)
def saved(request, tmp_path_factory):
    """The model, its folder, a tagged copy of that, and what our two ranks hold of it."""
    scratch = tmp_path_factory.mktemp("family")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        model = tiny_model(request.param)
        model.save_pretrained(scratch / "plain")
        tagged = tag(shutil.copytree(scratch / "plain", scratch / "tagged"))
        yield model, scratch / "plain", tagged, our_holdings(tagged)
    shutil.rmtree(scratch)


def held_otherwise(ours, theirs):
    return {
        name
        for own, other in zip(ours, theirs, strict=True)
        for name, mask in own.items()
        if not torch.equal(mask, other[name])
    }


def gathered(model, names):
    """Where transformers gathers, its cuts need not suit the next layer, and ours do."""
    modules = [name for name, style in (model.tp_plan or {}).items() if "_gather" in style]
    endings = tuple(f".{name.rpartition('.')[2]}" for name in modules)
    return {name for name in names if name.rpartition(".")[0].endswith(endings)}


def block_of(name):
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would put these ranks on GPUs")
def test_shards_are_those_of_transformers_or_add_up(saved):
    model, folder, tagged, ours = saved
    is_described = model.config.model_type in DESCRIBED
    planned = any(".*." in name for name in model.tp_plan or {})
    whole = [{name: torch.ones_like(mask) for name, mask in ours[0].items()}] * 2
    planned &= model.config.model_type not in CUT_WRONGLY_BY_TRANSFORMERS
    theirs = transformers_holdings(type(model), tagged) if planned else whole
    others = held_otherwise(ours, theirs)
    others -= vocabulary_names(ours, model.get_input_embeddings().weight.shape[0])
    assert others & split_names(theirs) <= gathered(model, others)
    # The files that were written by hand have tests of their own for the rest.
    if is_described and others:
        assert others <= split_names(ours)
        blocks = set(map(block_of, others))
        names = [name for name in split_names(ours) if block_of(name) in blocks]
        assert_ranks_add_up(type(model), folder, ours, names, logits_of)


def test_experts_are_split_or_dealt(saved):
    _, _, tagged, ours = saved
    experts = [name for name in ours[0] if ".experts." in name and ours[0][name].ndim > 1]
    experts = [name for name in experts if not name.endswith("bias")]
    if experts:
        assert split_names(ours) >= set(experts)
        dealt = our_holdings(tagged, 2, "--expert-parallel")
        for name in experts:
            by_expert = torch.stack([own[name] for own in dealt]).flatten(-2)
            assert by_expert.all(-1).sum(0).eq(1).all(), name
    else:
        assert 2 in facts_of(tagged)["tp_sizes"]


def test_description_knows_the_config_and_the_names_in_memory(saved, tmp_path):
    model, folder, _, _ = saved
    file = DESCRIBED.get(model.config.model_type)
    if file is None:
        pytest.skip("its file was written by hand, and has tests of its own")
    found = facts_of(folder)
    assert found["missing"] == found["skipped"] == []
    shutil.copy(folder / "config.json", tmp_path)
    values = sum(each.numel() for each in read_hf(folder).values())
    assert plan(tmp_path, "--dtype", "fp32")["ranks"][0]["bytes_read"] == 4 * values
    if "hf5_module" in (file.get("layouts") or ()):
        state = {
            n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys
        }
        held = read_ranks(reshard(folder, tmp_path / "held", "--tp", 1, "--layout", "hf5_module"))
        assert_ranks_hold(held, [state])


@pytest.mark.long
def test_described_shards_are_those_of_vllm(saved):
    model, _, tagged, ours = saved
    family = model.config.model_type
    if family not in (*DESCRIBED, *AS_IN_VLLM):
        pytest.skip("its file was written by hand, and has tests of its own")
    try:
        theirs = vllm_holdings(tagged, with_mtp=False)
    except VllmCannotLoadError as error:
        if family in AS_IN_VLLM:
            raise
        pytest.skip(f"vLLM cannot load it here: {str(error).splitlines()[-1][:100]}")
    # vLLM leaves some families to transformers.
    both = split_names(ours) & split_names(theirs)
    both -= {name for name in gathered(model, both) if "lm_head" not in name}
    assert_held_alike(ours, theirs, but=() if family in AS_IN_VLLM else ours[0].keys() - both)


def test_wrong_axis_does_not_add_up(tmp_path):
    model = tiny_model("qwen2_moe")
    model.save_pretrained(tmp_path / "plain")
    tagged = tag(shutil.copytree(tmp_path / "plain", tmp_path / "tagged"))
    expert = "model.layers.{layers}.mlp.experts.{experts}"
    wrong = {"extends": "qwen2_moe", "splits": {"across": {"kind": "rows", "count": "hidden"}}}
    wrong["modules"] = {f"{expert}.up_proj.weight": ["expert_size", "across"]}
    (tmp_path / "wrong.json").write_text(json.dumps(wrong))
    ours = our_holdings(tagged, 2, "--model", tmp_path / "wrong.json")
    names = [name for name in ours[0] if ".experts." in name]
    with pytest.raises(AssertionError, match="do not add up"):
        assert_ranks_add_up(type(model), tmp_path / "plain", ours, names, logits_of)


def test_checkpoint_that_only_borrows_a_type_loads_whole(load, folder):
    tiny_model("granite").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    loaded = load(folder)
    assert_ranks_hold(loaded.ranks, [read_hf(folder)])
    assert "'granite' does not fit" in loaded.outcome.stderr
    run("plan", folder, "--tp", 2).failed(2, "'granite' does not fit", "gate_proj", "--model")
    run("plan", folder, "--model", "granite").failed(1, "gate_proj")


def test_auto_keeps_what_a_described_family_stores_wider(load, folder):
    model = tiny_model("granite").to(torch.bfloat16)
    model.model.norm.float()
    model.save_pretrained(folder)
    assert_ranks_hold(load(folder).ranks, [read_hf(folder)])
    assert load(folder, "--dtype", "bf16").ranks[0]["model.norm.weight"].dtype == torch.bfloat16
