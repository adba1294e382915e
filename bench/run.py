"""Times tpload beside other loaders and the machine's limit: .venv/bin/python bench/run.py"""

import argparse
import dataclasses
import itertools
import json
import math
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from checkpoints import Format, write_checkpoint
from contenders import Tpload, TploadInPython
from machine import describe_machine
from measure import measure
from models import TINY, Model
from peers import PEERS
from results import Result, print_result, spread
from startup import time_startup
from targets import Target, gpu_targets, host_targets, startup_targets
from workloads import USUAL, WORKLOADS, Job, Workload


def measure_all(
    workloads: dict[str, Workload], arguments: argparse.Namespace, deadline: float
) -> Iterator[tuple[str, Result]]:
    def files_of(key: str) -> tuple[Model, Format, int]:
        return workloads[key].model, workloads[key].form, workloads[key].files

    tpload = TploadInPython() if arguments.device == "cuda" else Tpload(arguments.tpload)
    for files, keys in itertools.groupby(workloads, files_of):
        with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
            checkpoint = write_checkpoint(Path(scratch, "checkpoint"), *files)
            for key in keys:
                workload = workloads[key]
                job = Job(workload, checkpoint, arguments.ranks, arguments.device)
                peers = [peer for peer in PEERS if peer.name in arguments.peers]
                peers = [peer for peer in peers if workload.with_peers and files[1] in peer.forms]
                left = len(workloads) - list(workloads).index(key)
                due = time.monotonic() + (deadline - time.monotonic()) / left
                yield key, measure(job, tpload, peers, arguments.repeats, due, deadline)


def measure_startup(arguments: argparse.Namespace) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
        tiny = write_checkpoint(Path(scratch, "tiny"), TINY, "safetensors", 1)
        # Each of these takes seconds on a GPU, where the time is wanted for the loads.
        repeats = 1 if arguments.seconds < math.inf else arguments.repeats
        seconds = time_startup(arguments.tpload, tiny, arguments.device, repeats)
    print("\nWhole processes, on a tiny checkpoint")
    for name, series in seconds.items():
        print(f"  {name:28}{spread(series)}")
    return seconds


def parse_arguments() -> argparse.Namespace:
    build = Path(os.environ.get("TPLOAD_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
    peers = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    on_gpu = " ".join(USUAL["cuda"])
    add("--workloads", nargs="+", choices=WORKLOADS, help=f"default: all but -8b; cuda: {on_gpu}")
    add("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=int, choices=[1, 2, 4, 8], help="default: 2, or 1 with a single GPU")
    add("--repeats", type=int, default=5, help="timed runs of each contender (default: 5)")
    add("--seconds", type=float, default=math.inf, help="leave out runs to end within this time")
    add("--scratch", default="/var/tmp", help="a folder on the disk to test (default: /var/tmp)")
    add("--json", type=Path, help="a file for all figures, written after each workload")
    add("--chart", type=Path, help="an SVG file to draw the results in")
    add(
        "--tpload", type=Path, default=build / "tpload", help="the program; cuda: for start-up only"
    )
    add("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    arguments = parser.parse_args()
    most_ranks = torch.cuda.device_count() if arguments.device == "cuda" else 8
    arguments.ranks = arguments.ranks or max(1, min(2, most_ranks))
    if arguments.ranks > most_ranks:
        parser.error(f"each rank needs a GPU, and torch sees {most_ranks}")
    if not arguments.tpload.exists():
        parser.error(f"{arguments.tpload} does not exist: run launch/setup.sh --tests")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not arguments.seconds > 0:
        parser.error("--seconds must be more than 0")
    if not Path(arguments.scratch).is_dir():
        parser.error(f"--scratch {arguments.scratch} is not a folder")
    return arguments


def choose_workloads(arguments: argparse.Namespace) -> dict[str, Workload]:
    workloads = {
        key: workload.shrunk() if arguments.tiny else workload
        for key, workload in WORKLOADS.items()
        if key in (arguments.workloads or USUAL[arguments.device])
    }
    needed = max(workload.model.tensor_bytes() for workload in workloads.values())
    if shutil.disk_usage(arguments.scratch).free < needed:
        raise SystemExit(f"{arguments.scratch} lacks {needed / 1e9:.0f} GB; give another --scratch")
    return workloads


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    workloads = choose_workloads(arguments)
    machine = describe_machine(arguments.device)
    print(
        f"{arguments.ranks} ranks on {machine['device']}, {machine['cores']} cores, "
        f"{arguments.repeats} interleaved runs; every loader's bits are checked against torch's",
        flush=True,
    )
    failures: list[str] = []
    try:
        startup = measure_startup(arguments)
    except subprocess.CalledProcessError as error:
        startup = {}
        failures.append(f"`{shlex.join(error.cmd)}` ended with status {error.returncode}")
    results: dict[str, Result] = {}
    targets: list[Target] = []
    judge = gpu_targets if arguments.device == "cuda" else host_targets
    for key, result in measure_all(workloads, arguments, deadline):
        print_result(result)
        results[key] = result
        loaded = {key: each for key, each in results.items() if Tpload.name in each.seconds}
        targets = [*judge(loaded), *(startup_targets(startup) if startup else [])]
        if arguments.json:
            figures = {
                "machine": machine,
                "ranks": arguments.ranks,
                "tiny": arguments.tiny,
                "startup": startup,
                "workloads": {key: dataclasses.asdict(each) for key, each in results.items()},
                "targets": [dataclasses.asdict(each) | {"met": each.met()} for each in targets],
            }
            arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    print("\nTargets", *targets, sep="\n  ", flush=True)
    failures += filter(None, (each.not_run.get(Tpload.name) for each in results.values()))
    if failures:
        raise SystemExit("\n".join(f"tpload: {reason}" for reason in failures))
    if arguments.chart:
        from chart import draw_chart  # Only this needs matplotlib.

        draw_chart(list(results.values()), arguments.chart)


if __name__ == "__main__":
    main()
