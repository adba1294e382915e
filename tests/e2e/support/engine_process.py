"""Asks a long-lived process in an engine's environment to load with tpload and its own loader."""

import atexit
import functools
import importlib.metadata
import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.programs import output_of
from support.shards import CACHE, VLLM_ENVIRONMENT, start_answering

SUMMARY = re.compile(
    r"tpload read ([\d,]+) bytes in [\d.]+ s; .* ([\d.]+)% fell back.*?(?:; ([\d,]+) tensors .*)?$",
    re.MULTILINE,
)
ENVIRONMENTS = {
    "vllm": VLLM_ENVIRONMENT,
    "sglang": VLLM_ENVIRONMENT
    | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_NCCL_SO_PATH": os.devnull,  # It would use an NCCL that loads, even on a CPU.
    },
}


class EngineError(Exception):
    """Holds the ranks' tracebacks."""


@dataclass
class Load:
    """What a rank logged of a model."""

    bytes_read: int
    percent_whole: float
    from_cache: int = 0


def loads_in(log):
    return [
        Load(int(read.replace(",", "")), float(share), int(cached.replace(",", "") or 0))
        for read, share, cached in SUMMARY.findall(log)
    ]


def _lend_package(folder):
    """An engine's environment is shared, so it only sees links to the installed tpload."""
    for name in ("tpload", "nanobind_backend"):
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            Path(folder, top).symlink_to(package.locate_file(top))


def require_engine(engine):
    if not any((CACHE / "tpload" / engine).glob(f"lib/*/site-packages/{engine}")):
        pytest.skip(f"{engine} is not installed; tests/install_long.sh does that")


def _python_of(engine):
    require_engine(engine)
    return CACHE / "tpload" / engine / "bin" / "python"


def run_with(engine, program, *arguments):
    """Gives its output."""
    with tempfile.TemporaryDirectory() as links:
        _lend_package(links)
        paths = {"PYTHONPATH": f"{program.parent}:{links}"}
        environment = os.environ | ENVIRONMENTS[engine] | paths
        return output_of(
            _python_of(engine), program, *map(str, arguments), environment=environment, deadline=900
        )


@functools.cache
def _process(engine):
    python, links = _python_of(engine), tempfile.TemporaryDirectory()
    atexit.register(links.cleanup)
    _lend_package(links.name)
    programs, shared = (Path(__file__).with_name(f"in_{each}") for each in (engine, "engine"))
    paths = {"PYTHONPATH": f"{programs}:{shared}:{links.name}"}
    return start_answering([python, programs / "serve_tests.py"], ENVIRONMENTS[engine] | paths)


def ask(engine, task, /, **request):
    """Runs a task of the engine's serve_tests.py. Gives each process's result, and their log."""
    process, log = _process(engine)
    log.seek(0)  # The process writes at the same offset.
    log.truncate()
    print(json.dumps(request | {"task": task}, default=str), file=process.stdin, flush=True)
    answer = process.stdout.readline()
    log.seek(0)
    if not answer:
        _process.cache_clear()
        pytest.fail(f"{engine}'s process ended:\n{log.read()[-4000:]}")
    if isinstance(results := json.loads(answer), str):
        raise EngineError(f"{log.read()[-4000:]}\n{results}")
    return results, log.read()


def assert_same_parameters(engine, /, **request):
    """As the engine's default loader gives. Returns what each rank logged of each load."""
    ranks, log = ask(engine, "parameters", **request)
    assert all(rank["compared"] > 0 for rank in ranks)
    different = [rank["different"] for rank in ranks]
    assert not any(different), different
    assert "own reader" not in log
    loads = loads_in(log)
    assert len(loads) >= len(ranks)
    print(loads)
    return loads
