"""Runs `tpload reshard` and `tpload verify`, and damages what they work on."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.command import BUILD, run


def reshard(source, out, *options, **run_options):
    run("reshard", source, out, *options, **run_options).succeeded()
    return out


def verify(*arguments, **run_options):
    """The JSON verdict, which must agree with the exit status."""
    outcome = run("verify", *arguments, "--json", **run_options)
    assert outcome.stdout, outcome.stderr
    verdict = json.loads(outcome.stdout)
    assert outcome.status == (0 if verdict["ok"] else 1), outcome.stderr
    assert verdict["ok"] == (verdict["errors"] == [])
    return verdict


def kinds_and_tensors(findings):
    return {(finding["kind"], finding["tensor"]) for finding in findings}


def manifest_of(folder):
    return json.loads((folder / "tpload.json").read_text())


def read_hf(folder):
    parts = [load_file(path) for path in folder.glob("model*.safetensors")]
    tensors = {name: tensor for part in parts for name, tensor in part.items()}
    assert len(tensors) == sum(map(len, parts))
    return tensors


def logits(folder):
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"]
    with torch.no_grad():
        return model(torch.arange(40)[None]).logits


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def data_ranges(path):
    """Where each tensor lies in a safetensors file."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: range(*(start + offset for offset in entry["data_offsets"]))
        for name, entry in header.items()
    }


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def faulty(part, **settings):
    """The `rank_environment` that preloads a library of tests/verify."""
    library = BUILD / "faults" / f"libfaulty_{part}.so"
    if not library.exists():
        pytest.skip(f"the build has no {library.name}: configure it with TPLOAD_BUILD_TESTS=ON")
    environment = {f"FAULT_{name.upper()}": value for name, value in settings.items()}
    return lambda rank: environment | {"LD_PRELOAD": library}
