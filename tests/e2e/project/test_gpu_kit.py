"""bench/gpu.sh: what it packs, and how its stages are judged. Nothing here is built."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from support.command import execute
from support.programs import ROOT, output_of

STAGES = ["build", "test", "sanitize", "bench"]

PASSES = "def test_{}(): pass"
SKIPS = "def test_{}(): pytest.skip('the tool refuses the device')"
FAILS = "def test_{}(): assert False"


class Project:
    """The real scripts, around a build and a torch that only pretend, and tests of our choosing."""

    def __init__(self, root):
        self.root = root
        for part in ["bench", "launch"]:
            shutil.copytree(ROOT / part, root / part)
        python = (
            f'PYTHONPATH="{root}/site" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=xdist.plugin'
        )
        self.write(".venv/bin/python", f'#!/bin/sh\n{python} exec "{sys.executable}" "$@"')
        self.write(
            "site/torch.py", "from unittest.mock import Mock\nzeros = cuda = __version__ = Mock()"
        )
        self.write("build/tpload", "")
        self.write("build/CTestTestfile.cmake", f"add_test(unit {shutil.which('true')})")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text + "\n")
        (self.root / name).chmod(0o755)

    def has_tests(self, **tests):
        head = "import time, pytest\npytestmark = pytest.mark.gpu"
        self.write("test_it.py", "\n".join([head, *(t.format(name) for name, t in tests.items())]))

    def run(self, *words, **settings):
        environment = os.environ | settings
        environment["PATH"] = f"{self.root}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        return execute([self.root / "bench" / "gpu.sh", *words], environment, 300)

    def record(self, stage):
        return json.loads((self.root / "build-gpu" / "results" / f"{stage}.json").read_text())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def step_named(record, name):
    [step] = [step for step in record["steps"] if step["name"] == name]
    return step


def test_a_failure_stops_no_later_step_or_stage(project):
    project.has_tests(bad=FAILS, good=PASSES, compute_sanitizer=PASSES)
    assert project.run("test", "sanitize").status == 1
    tests = project.record("test")
    assert (tests["verdict"], project.record("sanitize")["verdict"]) == ("failed", "passed")
    found = step_named(tests, "the tests labelled gpu")["results"]
    assert found == {"passed": 1, "failed": ["test_it::test_bad"], "skipped": {}}
    assert step_named(tests, "the C++ tests")["verdict"] == "passed"


@pytest.mark.parametrize(
    ("stage", "status", "verdict"), [("test", 1, "failed"), ("sanitize", 77, "skipped")]
)
def test_skipping_every_test_is_no_pass(project, stage, status, verdict):
    project.has_tests(load=SKIPS, compute_sanitizer=SKIPS)
    outcome = project.run(stage)
    assert (outcome.status, project.record(stage)["verdict"]) == (status, verdict)
    assert "0 passed, 0 failed, 1 skipped (the tool refuses the device)" in outcome.stdout


def test_the_deadline_ends_a_step_with_its_children_and_no_later_stage(project, tmp_path):
    child = tmp_path / "child"
    project.write("launch/setup.sh", f'#!/bin/sh\nsleep 600 &\necho $! >"{child}"\nwait')
    (project.root / "build" / "tpload").unlink()
    assert project.run("--deadline", 3, "build", "bench").status == 1
    assert "deadline" in step_named(project.record("build"), "set-up")["note"]
    assert "run the build stage" in step_named(project.record("bench"), "stopped")["note"]
    state = Path("/proc", child.read_text().strip(), "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_without_a_card_only_the_build_passes(project):
    project.write("launch/setup.sh", "#!/bin/sh")
    project.write("site/pip.py", "raise SystemExit('no such package')")
    project.write("site/torch.py", "raise RuntimeError('Found no NVIDIA driver')")
    outcome = project.run()
    assert outcome.status == 1
    assert [project.record(stage)["verdict"] for stage in STAGES] == ["passed", *["failed"] * 3]
    assert step_named(project.record("build"), "instanttensor")["verdict"] == "skipped"
    assert "torch cannot use a GPU" in outcome.stdout


def test_other_options_reach_the_benchmark(project, tmp_path):
    project.write("bench/run.py", "import sys; print('given', *sys.argv[1:])")
    assert (
        project.run("bench", "--out", tmp_path / "out", "--workloads", "warm", "cold").status == 1
    )
    log = (tmp_path / "out" / "bench.log").read_text()
    [given] = [line for line in log.splitlines() if line.startswith("given")]
    assert given.startswith("given --device cuda")
    assert given.endswith("--workloads warm cold")
    assert "it left no figures" in log


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["biuld"], 2, "there is no stage 'biuld'"),
        (["test", "--ranks", 8], 2, "only the bench stage could take --ranks"),
        (["bench", "--json", "figures"], 2, "choose its folder with --out"),
        (["--kit", ROOT / "docs", "build"], 1, "is not a kit"),
        (["pack", ROOT / "docs"], 1, "holds other files"),
    ],
)
def test_wrong_arguments_are_refused(project, words, status, message):
    outcome = project.run(*words)
    assert outcome.status == status
    assert message in outcome.stdout + outcome.stderr


class Packages:
    """Folders of our own, which take the place of apt's and pip's servers."""

    def __init__(self, project):
        self._project, self._folder = project, project.root / "packages"
        self._folder.mkdir()
        copy_each = f'for name; do cp "{self._folder}/$name.deb" . || exit; done'
        project.write("bin/apt-get", f"#!/bin/sh\nshift\n{copy_each}")

    def debian(self, name, *files, link=None, needs="libc6"):
        control = [f"Package: {name}", "Version: 1", "Architecture: all", f"Depends: {needs}"]
        self._project.write(f"{name}/DEBIAN/control", "\n".join(control))
        for file in files:
            self._project.write(f"{name}/{file}", name)
        tree = self._project.root / name
        if link:
            (tree / link[0]).parent.mkdir(parents=True, exist_ok=True)
            (tree / link[0]).symlink_to(link[1])
        output_of("dpkg-deb", "--nocheck", "--build", tree, self._folder / f"{name}.deb")

    def wheel(self, name, *needs, size=0):
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1"]
        metadata += [f"Requires-Dist: {need}" for need in needs]
        with zipfile.ZipFile(self._folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(metadata))
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0")
            wheel.writestr(f"{name}.py", bytes(size))

    def pack(self, kit):
        only_ours = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self._folder)}
        return self._project.run("pack", kit, PIP_CONFIG_FILE=os.devnull, **only_ours)


DEPENDENCIES = "apt one-dev build one.h\npip small tests\npip huge build large\n"


@pytest.fixture
def packages(project):
    if not shutil.which("dpkg-deb"):
        pytest.skip("packing needs Debian or Ubuntu")
    packages = Packages(project)
    project.write("launch/dependencies.txt", DEPENDENCIES)
    project.write("bench/peers.txt", "peer")
    packages.debian("one-dev", "usr/include/one.h")
    packages.wheel("peer", "torch", "huge>=1", "helper", 'docs; extra == "docs"')
    for name in ["small", "helper", "openmpi", "pip"]:
        packages.wheel(name)
    return packages


def wheels_in(kit):
    return {path.name.partition("-")[0] for path in (kit / "wheels").iterdir()}


def test_the_kit_follows_the_dependencies(project, packages, tmp_path):
    kit = tmp_path / "kit"
    packages.pack(kit).succeeded()
    assert wheels_in(kit) == {"small", "peer", "helper", "openmpi", "pip"}

    changed = DEPENDENCIES.replace("small", "other") + "apt two-dev tests two.h"
    project.write("launch/dependencies.txt", changed)
    outcome = project.run("--kit", kit, "build")
    assert outcome.status == 1
    assert "older than the need for two-dev; pack it again" in outcome.stdout

    link = ("usr/lib/libtwo.so", "/lib/libtwo.so.1")
    packages.debian("two-dev", "usr/include/two.h", link=link, needs="libc6, two (= 1)")
    packages.debian("two", "lib/libtwo.so.1")
    packages.wheel("other")
    packages.pack(kit).succeeded()
    assert wheels_in(kit) == {"other", "peer", "helper", "openmpi", "pip"}
    output_of("tar", "-xf", kit / "libraries.tar.gz", "-C", tmp_path)
    assert {path.name for path in (tmp_path / "include").iterdir()} == {"one.h", "two.h"}
    assert (tmp_path / "lib" / "libtwo.so").read_text() == "two\n"


def test_a_kit_of_45_mib_is_refused(packages, tmp_path):
    packages.wheel("small", size=45 * 2**20)
    outcome = packages.pack(tmp_path / "kit")
    assert outcome.status == 1
    assert "must stay under 45" in outcome.stderr
    assert not (tmp_path / "kit").exists()
