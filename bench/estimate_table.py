"""Prints the estimates of docs/estimates.md for three large models: python3 bench/estimate_table.py

Nothing is loaded or timed: the bytes are the planner's, and the rates are assumed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import sparse

NODES = "--ranks-per-node 8 --upload-rate 25GB/s"
CLUSTERS = {
    "Shared store": "--node-read-rate 10GB/s --total-read-rate 100GB/s --link-rate 3200Gbit/s",
    "Local disks, Ethernet": "--node-read-rate 25GB/s --link-rate 100Gbit/s",
}
JOBS = [
    ("Llama 70B, bf16", sparse.llama_70b, ["--tp 8"]),
    ("Llama 405B, bf16", sparse.llama_405b, ["--tp 8 --pp 2", "--tp 16"]),
    (
        "DeepSeek-V3 671B, fp8",
        sparse.deepseek_v3,
        ["--tp 16 --dp 16 --expert-parallel", "--tp 8 --pp 4 --dp 8"],
    ),
]


def plan(tpload: Path, checkpoint: Path, options: str) -> Any:
    command = [str(tpload), "plan", str(checkpoint), "--json", *options.split()]
    planned = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if planned["warnings"]:
        sys.exit(f"{checkpoint} is not the whole model: {planned['warnings']}")
    return planned


def row(tpload: Path, checkpoint: Path, mesh: str) -> list[str]:
    plans = [plan(tpload, checkpoint, f"{mesh} {NODES} {rates}") for rates in CLUSTERS.values()]
    estimates = [planned["estimate"] for planned in plans]
    return [
        str(len(plans[0]["ranks"])),
        f"`{mesh}`",
        *(f"{limit['bytes'] / 1e9:.1f}" for limit in estimates[0]["limits"].values()),
        *(f"{estimate['seconds']:.1f} s, `{estimate['bottleneck']}`" for estimate in estimates),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpload", type=Path, default=Path(__file__).parents[1] / "build/tpload")
    tpload = parser.parse_args().tpload
    limits = ["`node_read`", "`total_read`", "`link`", "`upload`"]
    heading = ["Model", "GPUs", "Mesh", *limits, *CLUSTERS]
    print("|", " | ".join(heading), "|\n" + "|---" * len(heading) + "|")
    for name, model, meshes in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = model().write(Path(scratch) / "model", files=160)
            for mesh in meshes:
                print("|", " | ".join([name, *row(tpload, checkpoint, mesh)]), "|", flush=True)


if __name__ == "__main__":
    main()
