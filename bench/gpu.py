"""The arguments of bench/gpu.sh. Like the package `kit`, it needs only Python's own library."""

import argparse
import itertools
import math
import signal
import sys
from pathlib import Path

from kit.contents import ROOT, KitError
from kit.pack import pack
from kit.stage import Stage, Verdict
from kit.stages import STAGES, Setting
from kit.workspace import KIT_WORK, Workspace

DEADLINE = 450
STATUS_SKIPPED = 77
USAGE = """bench/gpu.sh [--kit DIR] [--out DIR] [--deadline S] [STAGE...] [OPTIONS OF bench/run.py]
       bench/gpu.sh pack [--python X.Y] DIR"""


def pack_command(words: list[str]) -> None:
    about = "Gathers all that a GPU machine with torch, nvcc, CMake and ninja lacks."
    parser = argparse.ArgumentParser("bench/gpu.sh pack", description=about)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python", default="3.12", help="that machine's version (default: 3.12)")
    arguments = parser.parse_args(words)
    size = pack(arguments.folder.resolve(), arguments.python)
    print(f"gpu: packed {size / 2**20:.1f} MiB for Python {arguments.python} in {arguments.folder}")


def parse_stages(words: list[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    about = f"Runs these stages, or those named: {' '.join(STAGES)}. build needs no card."
    parser = argparse.ArgumentParser("bench/gpu.sh", USAGE, about, allow_abbrev=False)
    add = parser.add_argument
    add("--kit", type=Path, metavar="DIR", help="what pack made; without it, apt and pip are used")
    add("--out", type=Path, metavar="DIR", default=KIT_WORK / "results", help="for logs and JSON")
    add("--deadline", type=float, metavar="S", help=f"seconds for a stage (default: {DEADLINE})")
    arguments, rest = parser.parse_known_args(words)
    named = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    for_benchmark = rest[len(named) :]
    if unknown := [name for name in named if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {' '.join(STAGES)}")
    stages = [name for name in STAGES if name in named or not named]
    if for_benchmark and "bench" not in stages:
        parser.error(f"only the bench stage could take {for_benchmark[0]}")
    if any(word.startswith("--json") for word in for_benchmark):
        parser.error("the figures go into bench.json; choose its folder with --out")
    if arguments.deadline is not None and not arguments.deadline > 0:
        parser.error("--deadline must be more than 0")
    return arguments, stages, for_benchmark


def stages_command(words: list[str]) -> int:
    arguments, names, for_benchmark = parse_stages(words)
    kit = arguments.kit and arguments.kit.resolve()
    workspace = (
        Workspace(KIT_WORK / "venv", KIT_WORK / "build")
        if kit
        else Workspace(ROOT / ".venv", ROOT / "build")
    )
    setting = Setting(workspace, kit, for_benchmark)
    arguments.out.mkdir(parents=True, exist_ok=True)
    stages = []
    for name in names:
        # Downloads take what they take, and apt must not be cut short.
        usual = math.inf if name == "build" and not kit else DEADLINE
        environment = workspace.environment(offline=bool(kit))
        with Stage(name, arguments.out, arguments.deadline or usual, environment) as stage:
            STAGES[name](stage, setting)
        stages.append(stage)
    print("", *(f"gpu: {stage.summary()}" for stage in stages), sep="\n")
    print(f"gpu: logs and JSON are in {arguments.out}")
    verdicts = {stage.verdict() for stage in stages}
    return 1 if Verdict.FAILED in verdicts else STATUS_SKIPPED if Verdict.SKIPPED in verdicts else 0


def main(words: list[str]) -> int:
    # So that a step ends with us, and can itself be interrupted when we run in the background.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if words[:1] != ["pack"]:
            return stages_command(words)
        pack_command(words[1:])
    except (KitError, OSError) as error:
        print(f"gpu: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
