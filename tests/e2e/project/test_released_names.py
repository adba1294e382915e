"""What was released stays: names, parameters and JSON keys may be added to, and never withdrawn."""

import dataclasses
import inspect
import json

import pytest

import tpload
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.models import Llama
from support.resharding import manifest_of, reshard, verify

COLLECTIVE = {"group": None, "on_progress": None}
# The positional parameters, and the keywords with their defaults.
FUNCTIONS = {
    "load": (["checkpoint"], COLLECTIVE),
    "load_into": (["target", "checkpoint"], COLLECTIVE | {"strict": True}),
    "save": (
        ["weights", "folder"],
        COLLECTIVE | {"force": False, "staging": None, "timeout": None},
    ),
    "plan": (["checkpoint"], {}),
    "inspect": (["checkpoint"], {}),
}
TYPES = "Error Filled Options Progress RequestError Weights"
OPTIONS = """
    tp pp dp expert_parallel uneven dtype keep_fp32 keep_stored dtype_of promote_trainable
    allow_overflow model layout overlay device_map max_memory reserve no_split offload_dir device
    gpu exchange staging timeout io threads verify trace
"""
PHASES = "open plan allocate read upload exchange place verify"


def assert_has(found, names):
    assert set(names.split()) - set(found) == set()


@pytest.fixture
def llama(folder):
    return write_hf(folder, Llama(layers=1))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_python_functions(name):
    positional, keywords = FUNCTIONS[name]
    parameters = inspect.signature(getattr(tpload, name)).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    assert list(parameters)[: len(positional)] == positional
    assert set(kinds[: len(positional)]) == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert {keyword: parameters[keyword].default for keyword in keywords} == keywords
    assert name == "save" or inspect.Parameter.VAR_KEYWORD in kinds
    inspect.signature(getattr(tpload, name)).bind(*positional)  # Nothing more is required.


def test_python_types(llama):
    assert_has(tpload.__all__, " ".join([TYPES, *FUNCTIONS]))
    assert_has(vars(tpload), " ".join(["__version__", *tpload.__all__]))
    assert_has(tpload.Options.__annotations__, OPTIONS)
    filled = [field.name for field in dataclasses.fields(tpload.Filled)]
    assert_has(filled, "report missing unexpected device_map")
    # Callers unpack it, so it cannot even grow.
    assert tpload.Progress._fields == ("phase", "bytes_done", "bytes_total")
    assert_has(dir(tpload.load(llama, device="cpu")), "report device_map keys values items get")
    assert issubclass(tpload.Error, RuntimeError)
    assert issubclass(tpload.RequestError, tpload.Error)
    assert issubclass(tpload.RequestError, ValueError)


def test_report_keys(load, llama):
    report = load(llama, "--verify").report
    counts = "seconds phases bytes_read bytes_from_storage read_calls"
    assert_has(report, f"{counts} transport warnings ranks slowest_rank slowest_phase")
    assert_has(report["ranks"][0], f"{counts} rank host device bytes_sent bytes_placed peak_rss")
    assert_has(report["phases"], PHASES)
    assert_has(report["ranks"][0]["phases"], PHASES)


def test_plan_keys(llama):
    plan = json.loads(run("plan", llama, "--json").succeeded().stdout)
    assert_has(plan, "device_map devices ranks warnings")
    assert_has(plan["devices"][0], "device bytes budget")
    assert_has(plan["ranks"][0], "rank bytes_read bytes_placed")


def test_estimate_keys(llama):
    cluster = ("--tp", 2, "--ranks-per-node", 1, "--link-rate", "400Gbit/s")
    estimate = json.loads(run("plan", llama, *cluster, "--json").succeeded().stdout)["estimate"]
    assert_has(estimate, "seconds bottleneck limits nodes")
    assert_has(estimate["limits"]["link"], "bytes bytes_per_second seconds")
    assert_has(estimate["nodes"][0], "node bytes_read bytes_sent bytes_received")


def test_inspect_keys(llama):
    found = json.loads(run("inspect", llama, "--json").succeeded().stdout)
    assert_has(found, "path format layout architecture dtype dtype_source shards bytes tp_sizes")
    assert_has(found, "skipped missing other_sets files tensors")
    assert_has(found["files"][0], "path bytes")
    assert_has(found["tensors"][0], "name dtype shape pieces split_axis tied")


def test_verify_keys(llama, tmp_path):
    doubled = {name: tensor * 2 for name, tensor in Llama(layers=1).hf_tensors().items()}
    other = write_safetensors(tmp_path / "other", doubled, Llama(layers=1).hf_config())
    verdict = verify(llama, other)
    assert_has(verdict, "ok tensors digests_checked errors warnings")
    assert_has(verdict["errors"][0], "kind tensor message differing_elements max_difference")


def test_manifest_keys(llama, tmp_path):
    manifest = manifest_of(reshard(llama, tmp_path / "out"))
    assert_has(manifest, "version mesh layout config dtype files box_sets tensors digests")
    assert_has(manifest["files"][0], "name rank digest label")
