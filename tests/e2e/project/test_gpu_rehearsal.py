"""Every stage of bench/gpu.sh, from a real kit, on a bare machine with the oldest torch.

The stand-in takes the card's place, so this is no GPU run and its times mean nothing.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.command import execute
from support.programs import ROOT, output_of
from support.wheel import BARE, OLDEST, require_bare_machine

KIT = ROOT / "build-kit"  # tests/install_long.sh makes it.
HOUR = 3600
PEERS = {"InstantTensor", "fastsafetensors", "Run:ai streamer", "safetensors", "torch DCP"}
PEERS |= {"safetensors pread", "safetensors prefetch"}
OURS = {"tpload", "the limit"}


class Machine:
    """It has a copy of the sources, and nothing that this checkout has built."""

    def __init__(self, home):
        self.home, self.source = home, home / "source"
        self.build = self.source / "build-gpu" / "build"

    def copy_sources(self):
        names = output_of("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
        for name in filter(lambda name: (ROOT / name).exists(), names):
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, self.source / name)

    def run(self, *command, **settings):
        tests, toolkit = self.source / "tests", Path(shutil.which("nvcc")).parent
        usual = {
            "HOME": self.home,
            "PATH": f"{OLDEST}/bin:{tests}/kit/bin:{toolkit}:/usr/bin:/bin",
            "PYTHONPATH": f"{tests}/kit/site:{tests}/stand_in",
            "LD_LIBRARY_PATH": self.build / "stand_in",
            "TPLOAD_STAND_IN_GPUS": 1,
        }
        variables = [f"{name}={value}" for name, value in (usual | settings).items()]
        command = [*BARE, "env", "-i", *variables, *command]
        return execute(command, os.environ, 2 * HOUR, cwd=self.source)

    def stage(self, name, *options, verdict="passed", **settings):
        """Gives its steps by name. It gets more time than on a machine of 16 cores."""
        out = self.home / "out"
        shutil.rmtree(out, ignore_errors=True)
        command = ["bench/gpu.sh", "--kit", KIT, "--out", out, "--deadline", HOUR, name, *options]
        outcome = self.run(*command, **settings)
        log = (out / f"{name}.log").read_text()
        record = json.loads((out / f"{name}.json").read_text())
        assert record["verdict"] == verdict, log + outcome.stderr
        assert outcome.status == {"passed": 0, "failed": 1, "skipped": 77}[verdict]
        print(outcome.stdout.rpartition("\n\n")[2])
        return {step["name"]: step for step in record["steps"]}

    def benchmark(self, *options, **settings):
        tiny = ["--tiny", "--scratch", self.home, *options]
        lines = self.source / "tests" / "kit" / "coverage.ini"
        steps = self.stage("bench", *tiny, COVERAGE_PROCESS_START=lines, **settings)
        return steps["the benchmark"]["results"]


def check_bareness(machine):
    versions = """import sys; from importlib.metadata import version
print(*(each.rpartition(".")[0] for each in
    [sys.version.split()[0], version("torch"), version("transformers")]))"""
    assert machine.run("python", "-c", versions).stdout == "3.12 2.11 5.17\n"
    assert machine.run("id", "-u").stdout == "1000\n"
    addresses = json.loads(machine.run("ip", "-json", "address", "show", "up").stdout)
    assert [each["ifname"] for each in addresses if each] == ["lo"]
    for program in ["apt-get", "ccache", "mpirun", "pytest"]:
        assert machine.run("sh", "-c", f"command -v {program}").stdout == ""
    libraries = "ls -L /usr/lib/*/libsimdjson.* /usr/lib/*/libmpi.*"
    assert machine.run("sh", "-c", libraries).stdout == ""
    for header, found in [("vector", True), ("nlohmann/json.hpp", False), ("gtest/gtest.h", False)]:
        outcome = machine.run("c++", "-E", "-x", "c++", "-include", header, os.devnull)
        assert (outcome.status == 0) == found, header


def check_build(machine):
    assert {step["verdict"] for step in machine.stage("build").values()} == {"passed"}
    built = {path: path.stat().st_mtime_ns for path in machine.build.rglob("*.o")}
    assert built
    assert "libraries" not in machine.stage("build")
    assert built == {path: path.stat().st_mtime_ns for path in built}


def check_tests(machine):
    assert machine.stage("test")["the tests labelled gpu"]["results"]["passed"] > 0
    assert machine.stage("sanitize")["compute-sanitizer"]["results"]["skipped"] == {}


def timed_in(figures):
    return {key: set(each["seconds"]) for key, each in figures["workloads"].items()}


def check_benchmark_on_one_card(machine):
    figures = machine.benchmark("--repeats", 2)
    assert (figures["machine"]["device"], figures["ranks"]) == ("stand-in (not a GPU)", 1)
    whole = {f"{kind}-8b": OURS | PEERS | {"transformers"} for kind in ["warm", "cast", "cold"]}
    assert timed_in(figures) == whole | {"experts": OURS | PEERS}
    assert figures["workloads"]["warm-8b"]["gpu_overhead_bytes"] > 0
    assert None not in [target["met"] for target in figures["targets"]]


def check_benchmark_on_eight_cards(machine):
    options = ["--ranks", 8, "--repeats", 1, "--workloads", "warm", "exchange", "merge"]
    figures = machine.benchmark(*options, "redistribute", TPLOAD_STAND_IN_GPUS=8)
    assert timed_in(figures) == {
        "warm": OURS | PEERS | {"transformers"},
        "exchange": OURS,
        "merge": OURS | {"torch.load"},
        "redistribute": OURS | {"torch DCP"},
    }
    [report] = figures["workloads"]["exchange"]["reports"]
    assert (report["transport"], len(report["ranks"])) == ("nccl", 8)


def check_benchmark_goes_past_failures(machine):
    """The command fails, NCCL cannot start, one peer is gone and another is broken."""
    packages = next((machine.source / "build-gpu" / "venv").glob("lib/*/site-packages"))
    shutil.rmtree(packages / "instanttensor")
    (packages / "fastsafetensors" / "__init__.py").write_text("raise OSError('no driver')")
    options = ["--tpload", "/bin/false", "--repeats", 2, "--peers", "InstantTensor"]
    options += ["fastsafetensors", "--workloads", "warm", "exchange", "cold"]
    faults = {"TPLOAD_STAND_IN_GPUS": 2, "TPLOAD_STAND_IN_NCCL": "refuse"}
    figures = machine.benchmark(*options, verdict="failed", **faults)
    assert timed_in(figures) == {"warm": OURS, "exchange": {"the limit"}, "cold": OURS}
    assert "starting NCCL failed" in figures["workloads"]["exchange"]["not_run"]["tpload"]
    reasons = figures["workloads"]["warm"]["not_run"]
    assert "not installed" in reasons["InstantTensor"]
    assert reasons["fastsafetensors"] == "OSError: no driver"
    assert [target["met"] for target in figures["targets"] if "peer" in target["what"]] == [None]


def check_coverage(machine):
    coverage, settings = ["python", "-m", "coverage"], "--rcfile=tests/kit/coverage.ini"
    machine.run(*coverage, "combine", "--keep", settings).succeeded()
    report = machine.run(*coverage, "report", settings)
    print(report.stdout)
    assert report.status == 0, report.stdout
    assert "bench/gpu_memory.py" in report.stdout


@pytest.mark.long
def test_every_stage_runs_on_a_bare_machine(tmp_path):
    """One test, since all stages need the one build."""
    for program in ["apt-get", "nvcc"]:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH")
    if not (OLDEST / "bin" / "coverage").exists():
        pytest.skip("no Python 3.12 with torch 2.11; tests/install_long.sh makes one")
    require_bare_machine()
    assert KIT.exists(), "tests/install_long.sh has packed no kit"
    assert sum(path.stat().st_size for path in KIT.rglob("*")) < 45 * 2**20

    machine = Machine(tmp_path)
    machine.copy_sources()
    check_bareness(machine)
    check_build(machine)
    check_tests(machine)
    check_benchmark_on_one_card(machine)
    check_benchmark_on_eight_cards(machine)
    check_benchmark_goes_past_failures(machine)
    check_coverage(machine)
