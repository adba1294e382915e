"""Times a warm load into host memory by tpload and by its peers: .venv/bin/python bench/run.py"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from contenders import Contender, Job, Peer, Run, Tpload
from limit import BareCopy
from peers import PEERS
from priming import primed
from workloads import WORKLOADS

MIB = 1 << 20
LEAST_SPEEDUP = 2.5
MOST_READ_RATIO = 1.02


def prepare(workload: str, ranks: int, scratch: Path) -> Job:
    checkpoint = scratch / workload
    if not checkpoint.exists():
        WORKLOADS[workload].write(checkpoint)
    return Job(workload, checkpoint, ranks)


def check_bits(contender: Contender, job: Job, scratch: Path) -> None:
    saved = scratch / "saved"
    contender.load(job, saved)
    held: list[dict[str, torch.Tensor]] = [{} for _ in range(job.ranks)]
    for rank, tensors in enumerate(held):
        for part in saved.glob(f"model-rank-{rank}-part-*.safetensors"):
            tensors.update(load_file(part))
    for weight in WORKLOADS[job.workload].weights():
        whole = weight.values().view(torch.int16)
        for rank, tensors in enumerate(held):
            axis = weight.split_axis
            expected = whole if axis is None else whole.chunk(job.ranks, axis)[rank]
            actual = tensors.get(weight.name)
            if actual is None or not torch.equal(actual.view(torch.int16), expected):
                sys.exit(f"{contender.name}: {weight.name} is wrong or missing on rank {rank}")
    shutil.rmtree(saved)
    print(f"{contender.name}: every rank's bits equal torch's slices", flush=True)


def warm(checkpoint: Path) -> None:
    """Some machines evict pages that have lain idle for a while."""
    buffer = bytearray(MIB)
    for path in checkpoint.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def time_interleaved(contenders: list[Contender], job: Job, repeats: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
    for repeat in range(repeats):
        for contender in reversed(contenders) if repeat % 2 else contenders:
            warm(job.checkpoint)
            with primed(job.checkpoint, 2 * WORKLOADS[job.workload].tensor_bytes()):
                runs[contender.name].append(contender.load(job))
    return runs


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_speeds(runs: dict[str, list[Run]], tensor_bytes: int) -> None:
    print(f"\n{'seconds':24}{'median':>8}{'least':>8}{'most':>8}{'GB/s':>8}")
    medians = {}
    for name, series in runs.items():
        seconds = [run.seconds for run in series]
        median = medians[name] = statistics.median(seconds)
        rate = tensor_bytes / median / 1e9
        print(f"{name:24}{median:8.3f}{min(seconds):8.3f}{max(seconds):8.3f}{rate:8.2f}")
    print(f"\ntime: {medians[Tpload.name] / medians[BareCopy.name]:.2f} times the limit's")
    for peer in PEERS:
        speedup = medians[peer] / medians[Tpload.name]
        print(
            f"speed: {speedup:.2f} times that of {peer} "
            f"(at least {LEAST_SPEEDUP}: {verdict(speedup >= LEAST_SPEEDUP)})"
        )


def print_costs(runs: list[Run], idle: Run, tensor_bytes: int, staging_bytes: int) -> None:
    """Each figure is the worst of the runs."""
    ratio = max(run.report["bytes_read"] for run in runs) / tensor_bytes
    print(
        f"bytes read: {ratio:.4f} times the tensors' "
        f"(at most {MOST_READ_RATIO}: {verdict(ratio <= MOST_READ_RATIO)})"
    )
    for rank, idle_rank in enumerate(idle.report["ranks"]):
        peak = max(run.report["ranks"][rank]["peak_rss"] for run in runs)
        placed = runs[0].report["ranks"][rank]["bytes_placed"]
        allowed = placed + staging_bytes + idle_rank["peak_rss"]
        print(
            f"rank {rank} peak memory: {peak / MIB:.0f} MiB (at most tensors {placed / MIB:.0f} + "
            f"staging {staging_bytes / MIB:.0f} + idle {idle_rank['peak_rss'] / MIB:.0f} = "
            f"{allowed / MIB:.0f}: {verdict(peak <= allowed)})"
        )


def parse_arguments() -> argparse.Namespace:
    build = Path(os.environ.get("TPLOAD_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-1b", help="what to load")
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=2, help="tp size")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--staging-mib", type=int, default=256, help="tpload's --staging")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="where to write files")
    parser.add_argument("--tpload", type=Path, default=build / "tpload", help="the program")
    arguments = parser.parse_args()
    if not arguments.tpload.exists():
        parser.error(f"{arguments.tpload} does not exist: run launch/setup.sh")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tpload = Tpload(arguments.tpload, arguments.staging_mib * MIB)
    contenders: list[Contender] = [tpload, *map(Peer, PEERS)]
    tensor_bytes = WORKLOADS[arguments.workload].tensor_bytes()
    print(
        f"{arguments.workload}: {tensor_bytes / 1e9:.2f} GB of bf16, warm cache, "
        f"{arguments.ranks} ranks on {len(os.sched_getaffinity(0))} cores, "
        f"{arguments.repeats} interleaved runs",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as folder:
        scratch = Path(folder)
        job = prepare(arguments.workload, arguments.ranks, scratch)
        for contender in contenders:
            check_bits(contender, job, scratch)
        runs = time_interleaved([*contenders, BareCopy()], job, arguments.repeats)
        idle = tpload.load(prepare("tiny", arguments.ranks, scratch))
    print_speeds(runs, tensor_bytes)
    print_costs(runs[tpload.name], idle, tensor_bytes, tpload.staging_bytes)


if __name__ == "__main__":
    main()
