"""Measures what planning costs as the world grows: python3 bench/planning.py

It needs the build's tests, for tests/scale/one_rank.cpp. It imports no torch, as a child's peak
memory starts from that of its parent.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import sparse

WORLDS = [16, 64, 256, 1024, 4096]
RANKS_PER_NODE = 8

# All ranks run in one process, so this case takes the square of the world in all.
LARGEST_WORLD_WITH_A_FILE_EACH = 1024

MOST_SECONDS = 2
MOST_MIB = 1024
MESH = ["--tp", "8", "--pp", "16", "--dp", "8"]
BUDGETS = ",".join(f"{stage}={40 if stage % 2 else 80}GiB" for stage in range(16))
COMMANDS = {
    "layers dealt evenly": [],
    "cut by memory": ["--device-map", "auto", "--max-memory", BUDGETS, "--reserve", "30GiB"],
    "--exchange never": ["--exchange", "never"],
}


def require_one_rank(parser: argparse.ArgumentParser, build: Path) -> None:
    if not (build / "one_rank").exists():
        parser.error(f"{build / 'one_rank'} does not exist: run tests/run.sh")


def one_rank(build: Path, *arguments: object) -> Any:
    command = [str(build / "one_rank"), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def set_up(build: Path, world: int, files: int, own_copies: bool) -> Any:
    """On a model so small that only the number of files and ranks counts."""
    model = sparse.llama(hidden=16, ffn=16, heads=8, layers=files // 8, vocabulary=16)
    with tempfile.TemporaryDirectory() as scratch:
        first = model.write(Path(scratch) / "0", files)
        for node in range(1, world // RANKS_PER_NODE):
            if own_copies:
                shutil.copytree(first, first.with_name(str(node)))
            else:
                first.with_name(str(node)).symlink_to(first)
        return one_rank(build, "set-up", scratch, world, RANKS_PER_NODE)


def print_growth(work: str, costs: list[Any], worlds: list[int]) -> None:
    """A row for each part that one_rank tells apart."""
    for part in costs[0]:
        own = [cost[part] for cost in costs]
        cells = [f"{c['cpu_seconds'] * 1e3:.0f} ms, {c['peak'] / 2**20:.1f} MiB" for c in own]
        cells += [""] * (len(worlds) - len(cells))
        print("|", " | ".join([f"{work}: {part}", *cells]), "|", flush=True)


def print_one_ranks_costs(build: Path, llama: Path, mixture: Path, worlds: list[int]) -> None:
    print("| Ranks |", " | ".join(f"{world:,}" for world in worlds), "|")
    print("|---" * (len(worlds) + 1) + "|")
    costs = [one_rank(build, "plan", llama, 8, 2, world // 16) for world in worlds]
    print_growth("405B, tp 8, pp 2", costs, worlds)
    costs = [one_rank(build, "plan", mixture, 8, 2, world // 16) for world in worlds]
    print_growth("671B, tp 8, pp 2", costs, worlds)
    costs = [
        one_rank(build, "plan", mixture, 16, 1, world // 16, "expert-parallel") for world in worlds
    ]
    print_growth("671B, tp 16, whole experts", costs, worlds)
    costs = [set_up(build, world, files=8, own_copies=True) for world in worlds]
    print_growth("Set-up, 8 files on each node's disk", costs, worlds)
    smaller = [world for world in worlds if world <= LARGEST_WORLD_WITH_A_FILE_EACH]
    costs = [set_up(build, world, files=world, own_copies=False) for world in smaller]
    print_growth("Set-up, a shared file for each rank", costs, worlds)


def time_command(command: list[str], total: int) -> float:
    began = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    seconds = time.perf_counter() - began
    ranks = json.loads(output)["ranks"]
    read = sum(rank["bytes_read"] for rank in ranks)
    expected = sum(rank["bytes_placed"] for rank in ranks) if "never" in command else total
    if len(ranks) != 1024 or read != expected:
        sys.exit(f"the plan has {len(ranks)} ranks read {read} bytes, not 1024 and {expected}")
    return seconds


def print_command_costs(build: Path, llama: Path, repeats: int) -> bool:
    """Whether they meet the target."""
    print("`tpload plan` on 405B, for tp 8 x pp 16 x dp 8")
    total = sparse.llama_405b().bytes()
    slowest = 0.0
    for case, options in COMMANDS.items():
        command = [str(build / "tpload"), "plan", str(llama), "--json", *MESH, *options]
        seconds = statistics.median(time_command(command, total) for _ in range(repeats))
        print(f"{case:20} {seconds:.3f} s")
        slowest = max(slowest, seconds)
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{'peak memory':20} {peak_mib:.0f} MiB", flush=True)
    return slowest <= MOST_SECONDS and peak_mib <= MOST_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--largest-world", type=int, choices=WORLDS, default=WORLDS[-1])
    parser.add_argument("--repeats", type=int, default=5, help="of each `tpload plan`")
    arguments = parser.parse_args()
    require_one_rank(parser, arguments.build)

    with tempfile.TemporaryDirectory() as scratch:
        llama = sparse.llama_405b().write(Path(scratch) / "llama", files=191)
        met = print_command_costs(arguments.build, llama, arguments.repeats)
        print("\nOne rank's CPU time and peak heap\n")
        mixture = sparse.deepseek_v3().write(Path(scratch) / "mixture", files=160)
        worlds = [world for world in WORLDS if world <= arguments.largest_world]
        print_one_ranks_costs(arguments.build, llama, mixture, worlds)
    if not met:
        sys.exit(f"`tpload plan` missed the target of {MOST_SECONDS} s and {MOST_MIB} MiB")


if __name__ == "__main__":
    main()
