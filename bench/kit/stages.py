"""The four stages."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kit.contents import Contents, KitError
from kit.junit import judge
from kit.offline_build import build_from_kit
from kit.stage import Stage, Verdict
from kit.workspace import Workspace

BENCHMARK_SHARE = 0.9
"""Of the stage's time. The rest is for its imports, and for a last run that is slow."""
USE_A_GPU = """import torch
torch.zeros(1, device="cuda")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name(), "- torch", torch.__version__)"""


@dataclass(frozen=True)
class Setting:
    workspace: Workspace
    kit: Path | None
    for_benchmark: list[str]


def build(stage: Stage, setting: Setting) -> None:
    if setting.kit:
        build_from_kit(stage, setting.workspace, setting.kit)
    elif stage.run("set-up", "launch/setup.sh", "--tests", "-DTPLOAD_WITH_CUDA=ON").passed():
        pip = [str(setting.workspace.python), "-m", "pip", "install", "--quiet"]
        for peer in Contents.wanted().peers:
            stage.run(peer, *pip, peer, optional=True)


def test(stage: Stage, setting: Setting) -> None:
    _require_build_and_gpu(stage, setting)
    # A test starts several ranks, and each of them holds a CUDA context.
    workers = str(max(1, min(len(os.sched_getaffinity(0)) // 4, 4)))
    selection = ["-k", "not compute_sanitizer", "--numprocesses", workers]
    _pytest(stage, setting, "the tests labelled gpu", selection, Verdict.FAILED)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = ["--parallel", workers, "--output-on-failure", "--output-junit", str(report)]
        step = stage.run("the C++ tests", "ctest", "--test-dir", setting.workspace.build, *options)
        judge(step, report, Verdict.FAILED)


def sanitize(stage: Stage, setting: Setting) -> None:
    _require_build_and_gpu(stage, setting)
    _pytest(stage, setting, "compute-sanitizer", ["-k", "compute_sanitizer"], Verdict.SKIPPED)


def bench(stage: Stage, setting: Setting) -> None:
    _require_build_and_gpu(stage, setting)
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures.json")
        options = ["--device", "cuda", "--json", str(figures)]
        options += ["--seconds", f"{BENCHMARK_SHARE * stage.seconds_left():.0f}"]
        command = [str(setting.workspace.python), "bench/run.py", *options, *setting.for_benchmark]
        step = stage.run("the benchmark", *command)
        if not figures.exists():
            step.verdict, step.note = Verdict.FAILED, step.note or "it left no figures"
            return
        step.results = json.loads(figures.read_text())
    met = Counter(target["met"] for target in step.results["targets"])
    absent = {name for each in step.results["workloads"].values() for name in each["not_run"]}
    notes = [
        f"{met[True]} targets met, {met[False]} missed, {met[None]} not judged",
        f"not run in some workload: {', '.join(sorted(absent))}" if absent else "",
        step.note,
    ]
    step.note = "; ".join(filter(None, notes))


def _require_build_and_gpu(stage: Stage, setting: Setting) -> None:
    workspace = setting.workspace
    if not (workspace.python.exists() and (workspace.build / "tpload").exists()):
        same = "the same --kit" if setting.kit else "no --kit"
        raise KitError(f"{workspace.build} has no tpload; run the build stage, with {same}")
    if not stage.run("a GPU", workspace.python, "-c", USE_A_GPU).passed():
        raise KitError(
            "torch cannot use a GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the driver "
            "suits torch's CUDA"
        )


def _pytest(
    stage: Stage, setting: Setting, name: str, selection: list[str], if_all_skipped: Verdict
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = ["-m", "gpu", "--continue-on-collection-errors", f"--junit-xml={report}"]
        step = stage.run(name, setting.workspace.python, "-m", "pytest", *options, *selection)
        judge(step, report, if_all_skipped)


STAGES: dict[str, Callable[[Stage, Setting], None]] = {
    stage.__name__: stage for stage in [build, test, sanitize, bench]
}
