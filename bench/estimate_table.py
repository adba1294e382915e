"""Prints the estimates of docs/estimates.md for three large models: python3 bench/estimate_table.py

No weight is loaded. The bytes are the planner's, opening and planning are timed on this machine,
and the rates and NCCL's start are assumed. It needs the build's tests, for their one_rank.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sparse
from planning import one_rank, require_one_rank

RANKS_PER_NODE = 8
NODES = f"--ranks-per-node {RANKS_PER_NODE} --upload-rate 25GB/s"
FABRIC = "--link-rate 3200Gbit/s"
ETHERNET = "--node-read-rate 25GB/s --link-rate 100Gbit/s"

# Users report 2 to 2.5 s among 8 GPUs and 4 s among 32, in NCCL's issues 534 and 1646.
NCCL_START_ON_ONE_NODE = 2.5
NCCL_START_ACROSS_NODES = 4.0

TIMINGS = 5


@dataclass(frozen=True)
class Cluster:
    options: str
    header_seconds: float = 0
    """The wait for listings and headers."""


CLUSTERS = {
    "Shared store": Cluster(f"--node-read-rate 10GB/s --total-read-rate 100GB/s {FABRIC}"),
    "Bucket": Cluster(
        f"--node-read-rate 5GB/s --total-read-rate 100GB/s {FABRIC} --staging 1GiB", 1.0
    ),
    "Local disks": Cluster(f"--node-read-rate 25GB/s {FABRIC}"),
    "Local disks, Ethernet": Cluster(ETHERNET),
    "The same, `--exchange never`": Cluster(f"{ETHERNET} --exchange never"),
}


@dataclass(frozen=True)
class Mesh:
    tp: int
    pp: int = 1
    dp: int = 1
    whole_experts: bool = False

    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    def options(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.dp}
        words = [f"--{name} {size}" for name, size in sizes.items() if size > 1]
        return " ".join(words + ["--expert-parallel"] * self.whole_experts)


JOBS = [
    ("70B", sparse.llama_70b, [Mesh(8)]),
    ("405B", sparse.llama_405b, [Mesh(8, pp=2), Mesh(16)]),
    ("671B", sparse.deepseek_v3, [Mesh(8, pp=4, dp=8), Mesh(16, dp=16, whole_experts=True)]),
]


def estimate_of(build: Path, checkpoint: Path, mesh: Mesh, cluster: Cluster) -> Any:
    options = f"{mesh.options()} {NODES} {cluster.options}".split()
    command = [str(build / "tpload"), "plan", str(checkpoint), "--json", *options]
    planned = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if planned["warnings"]:
        sys.exit(f"{checkpoint} is not the whole model: {planned['warnings']}")
    return planned["estimate"]


def set_up_seconds(build: Path, checkpoint: Path, mesh: Mesh) -> list[float]:
    """A rank's opening, and its planning."""
    words = ["plan", checkpoint, mesh.tp, mesh.pp, mesh.dp]
    words += ["expert-parallel"] * mesh.whole_experts
    runs = [one_rank(build, *words) for _ in range(TIMINGS)]
    return [
        statistics.median(run[part]["cpu_seconds"] for run in runs)
        for part in ("open", "place and plan")
    ]


def moving_seconds(estimate: Any, mesh: Mesh) -> float:
    """Reads that need no exchange go on while NCCL starts. The relay is counted after all else."""
    exchange, relay = estimate["exchange_seconds"], estimate["relay_seconds"]
    if exchange is None and relay is None:
        return float(estimate["seconds"])
    start = NCCL_START_ON_ONE_NODE if mesh.ranks() <= RANKS_PER_NODE else NCCL_START_ACROSS_NODES
    reading = [each["seconds"] or 0 for name, each in estimate["limits"].items() if name != "link"]
    return float(max(*reading, start + (exchange or 0)) + (relay or 0))


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    print("|", " | ".join(heading), "|\n" + "|---" * len(heading) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpload", type=Path, default=Path(__file__).parents[1] / "build/tpload")
    build = parser.parse_args().tpload.parent
    require_one_rank(parser, build)
    times, inputs = [], []
    for name, model, meshes in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = model().write(Path(scratch) / "model", files=160)
            for mesh in meshes:
                job = [f"{name} on {mesh.ranks()}", f"`{mesh.options()}`"]
                set_up = set_up_seconds(build, checkpoint, mesh)
                found = [estimate_of(build, checkpoint, mesh, each) for each in CLUSTERS.values()]
                totals = [
                    cluster.header_seconds + sum(set_up) + moving_seconds(estimate, mesh)
                    for cluster, estimate in zip(CLUSTERS.values(), found, strict=True)
                ]
                times.append([*job, *(f"{seconds:.1f} s" for seconds in totals)])
                limits = [f"{each['bytes'] / 1e9:.1f}" for each in found[0]["limits"].values()]
                inputs.append([*job, *limits, *(f"{seconds:.2f} s" for seconds in set_up)])
    print_table(["Model and GPUs", "Mesh", *CLUSTERS], times)
    print()
    names = ["`node_read`", "`total_read`", "`link`", "`upload`"]
    print_table(["Model and GPUs", "Mesh", *names, "Opening", "Planning"], inputs)


if __name__ == "__main__":
    main()
