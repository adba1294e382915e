"""from_pretrained and load_into on every family of the installed transformers, against its own.

A sample runs always, and all with --long. `-k 'gemma or mixtral'` names some.
"""

import copy
import os
import pickle
import warnings

import huggingface_hub.constants
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import initialization
from transformers.distributed import DistributedConfig

import tpload
from support.bits import assert_same_bits
from support.gloo import on_gloo_ranks
from support.same_model import assert_same_model, assert_same_tensors
from support.tiny_families import CUT_WRONGLY_BY_TRANSFORMERS, HEADS, logits_of, tiny_model

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SAMPLE = ("llama", "gemma3", "mixtral", "qwen3_vl_moe", "gpt_oss", "deepseek_v3", "t5", "gpt_neox")

# docs/transformers.md explains these.
OVERWRITTEN_BY_TRANSFORMERS = {"zaya": "balancing_biases", "kosmos-2": "embed_tokens.weight"}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def offline():
    """Some classes would look for kernels on the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield


def cause(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"


@pytest.fixture(
    scope="module",
    params=[pytest.param(f, marks=() if f in SAMPLE else pytest.mark.long) for f in sorted(HEADS)],
)
def saved(request, tmp_path_factory):
    """The class and its folder."""
    folder = tmp_path_factory.mktemp(request.param)
    try:
        model = tiny_model(request.param)
    except Exception as error:
        pytest.skip(f"no tiny model of it could be built: {cause(error)}")
    try:
        model.save_pretrained(folder)
        _, found = type(model).from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        pytest.skip(f"transformers cannot save and load it: {cause(error)}")
    if found["missing_keys"]:
        pytest.skip(f"transformers does not load what it saved: {min(found['missing_keys'])}")
    yield type(model), folder
    for file in folder.iterdir():
        file.unlink()


def seeded(load, *arguments, **keywords):
    """Some buffers are drawn at random."""
    torch.manual_seed(0)
    return load(*arguments, **keywords)


def assert_same_logits(model, expected):
    """Returns whether transformers' own runs on text alone."""
    try:
        wanted = logits_of(expected)
    except Exception:
        return False
    torch.testing.assert_close(logits_of(model), wanted, equal_nan=True)
    return True


def test_whole(saved, record_property):
    model_class, folder = saved
    for dtype in DTYPES:
        expected = seeded(model_class.from_pretrained, folder, dtype=dtype)
        model = seeded(tpload.from_pretrained, folder, dtype=dtype)
        assert_same_model(model, expected)
        if dtype == torch.float32:
            record_property("logits", assert_same_logits(model, expected))
        assert not model.tpload_report["fallbacks"]


def test_load_into_another_dtype_than_it_was_built_in(saved):
    model_class, folder = saved
    expected = seeded(model_class.from_pretrained, folder, dtype=torch.float32)
    config = copy.deepcopy(expected.config)
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = model_class._from_config(config, dtype=torch.bfloat16)
    filled = seeded(tpload.load_into, model, folder, dtype=torch.float32, device="cpu")
    assert not filled.report["fallbacks"]
    if changed := OVERWRITTEN_BY_TRANSFORMERS.get(config.model_type):
        for name, stored in load_file(folder / "model.safetensors").items():
            if name.endswith(changed):
                expected.state_dict()[name].copy_(stored)
    assert_same_tensors(model.requires_grad_(False), expected.requires_grad_(False))


def assert_slices_of(model, whole):
    for name, wanted in whole.state_dict().items():
        held = model.state_dict()[name]
        for placement in getattr(held, "placements", ()):
            if hasattr(placement, "dim"):
                sections = wanted.chunk(getattr(placement, "split_factor", 1), placement.dim)
                halves = [each.chunk(2, placement.dim)[dist.get_rank()] for each in sections]
                wanted = torch.cat(halves, placement.dim)
        assert_same_bits(held.to_local() if isinstance(held, DTensor) else held, wanted, name)


def compare_at_tp_2(model_class, folder, notes):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2", HF_DEACTIVATE_ASYNC_LOAD="1")
    warnings.simplefilter("ignore")
    note = notes / str(dist.get_rank())
    for dtype in DTYPES:
        halves, failure, failures = DistributedConfig(tp_size=2), None, [None, None]
        try:
            expected = seeded(
                model_class.from_pretrained, folder, dtype=dtype, distributed_config=halves
            )
        except Exception as error:
            failure = cause(error)
        dist.all_gather_object(failures, failure)
        if any(failures):
            note.write_bytes(pickle.dumps({"skip": failures[0] or failures[1]}))
            return
        model = seeded(tpload.from_pretrained, folder, dtype=dtype, tp_plan="auto", timeout=30)
        if model.config.model_type in CUT_WRONGLY_BY_TRANSFORMERS:
            expected = model_class.from_pretrained(folder, dtype=dtype)
            assert_slices_of(model, expected)
        else:
            assert_same_tensors(model, expected)
        if dtype == torch.float32:
            note.write_bytes(pickle.dumps({"logits": assert_same_logits(model, expected)}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would put these ranks on GPUs")
def test_at_tp_2(saved, tmp_path, record_property):
    on_gloo_ranks(2, compare_at_tp_2, *saved, tmp_path)
    noted = pickle.loads((tmp_path / "0").read_bytes())
    if "skip" in noted:
        pytest.skip(f"transformers cannot load it at tp 2: {noted['skip']}")
    record_property("logits", noted["logits"])
