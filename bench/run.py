"""Times tpload beside other loaders and the machine's limit: .venv/bin/python bench/run.py"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

import torch

from bits import expected_fingerprints, require_equal
from checkpoints import Format, write_checkpoint
from contenders import Contender, Limit, PeerContender, Run, Tpload
from models import TINY, Model
from page_cache import cache_state
from peers import PEERS
from priming import primed
from results import Result, print_result, spread
from startup import time_startup
from targets import gpu_targets, host_targets, startup_targets
from workloads import WORKLOADS, Job, Workload

PEER_SECONDS = 12
"""A peer's runs on one workload end once they have taken this long together."""


def record(result: Result, name: str, run: Run, job: Job) -> None:
    result.seconds.setdefault(name, []).append(run.seconds)
    result.bytes_read = max(result.bytes_read, run.report.get("bytes_read", 0))
    for rank in run.report.get("ranks", []):
        weights = rank["bytes_placed"] if job.device == "cpu" else 0
        result.overhead_bytes = max(result.overhead_bytes, rank["peak_rss"] - weights)


def measure(job: Job, arguments: argparse.Namespace) -> Result:
    result = Result(job.workload.title, job.workload.model.tensor_bytes())
    contenders: list[Contender] = [Tpload(arguments.tpload), Limit()]
    for peer in PEERS if job.workload.with_peers else []:
        if job.workload.form not in peer.forms or peer.name not in arguments.peers:
            continue
        if reason := peer.why_not(job):
            result.not_run[peer.name] = reason
        else:
            contenders.append(PeerContender(peer))
    expected = expected_fingerprints(job)
    with cache_state(job.checkpoint, job.workload.cold) as restore_cache:
        for repeat in range(arguments.repeats):
            for contender in reversed(contenders) if repeat % 2 else contenders:
                restore_cache()
                with primed(job.checkpoint, 2 * result.tensor_bytes):
                    run = contender.load(job, check=repeat == 0)
                if run.held is not None:
                    require_equal(contender.name, run.held, expected)
                record(result, contender.name, run, job)
            contenders[2:] = [
                peer for peer in contenders[2:] if sum(result.seconds[peer.name]) < PEER_SECONDS
            ]
    return result


def measure_all(workloads: dict[str, Workload], arguments: argparse.Namespace) -> dict[str, Result]:
    def files_of(key: str) -> tuple[Model, Format, int]:
        return workloads[key].model, workloads[key].form, workloads[key].files

    results = {}
    for files, keys in itertools.groupby(workloads, files_of):
        with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
            checkpoint = write_checkpoint(Path(scratch, "checkpoint"), *files)
            for key in keys:
                job = Job(workloads[key], checkpoint, arguments.ranks, arguments.device)
                results[key] = measure(job, arguments)
                print_result(results[key])
    return results


def measure_startup(arguments: argparse.Namespace) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
        tiny = write_checkpoint(Path(scratch, "tiny"), TINY, "safetensors", 1)
        seconds = time_startup(arguments.tpload, tiny, arguments.device, arguments.repeats)
    print("\nWhole processes, on a tiny checkpoint")
    for name, series in seconds.items():
        print(f"  {name:28}{spread(series)}")
    return seconds


def parse_arguments() -> argparse.Namespace:
    build = Path(os.environ.get("TPLOAD_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
    peers = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    add("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=int, choices=[1, 2, 4], help="default: 2, or 1 with a single GPU")
    add("--repeats", type=int, default=5, help="timed runs of each contender (default: 5)")
    add("--scratch", default="/var/tmp", help="a folder on the disk to test (default: /var/tmp)")
    add("--chart", type=Path, help="an SVG file to draw the results in")
    add("--tpload", type=Path, default=build / "tpload", help="the program")
    add("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    arguments = parser.parse_args()
    most_ranks = torch.cuda.device_count() if arguments.device == "cuda" else 4
    arguments.ranks = arguments.ranks or max(1, min(2, most_ranks))
    if arguments.ranks > most_ranks:
        parser.error(f"each rank needs a GPU, and torch sees {most_ranks}")
    if not arguments.tpload.exists():
        parser.error(f"{arguments.tpload} does not exist: run launch/setup.sh --tests")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(
        f"{arguments.ranks} ranks on {arguments.device}, {len(os.sched_getaffinity(0))} cores, "
        f"{arguments.repeats} interleaved runs; every loader's bits are checked against torch's",
        flush=True,
    )
    workloads = {
        key: workload.shrunk() if arguments.tiny else workload
        for key, workload in WORKLOADS.items()
        if key in arguments.workloads and (arguments.device == "cuda" or not workload.gpu_only)
    }
    results = measure_all(workloads, arguments)
    startup = measure_startup(arguments)
    targets = gpu_targets if arguments.device == "cuda" else host_targets
    print("\nTargets", *targets(results), *startup_targets(startup), sep="\n  ")
    if arguments.chart:
        from chart import draw_chart  # Only this needs matplotlib.

        draw_chart(list(results.values()), arguments.chart)


if __name__ == "__main__":
    main()
