"""Times reshard against cp plus sync, and a warm load on two ranks with and without --verify."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from checkpoints import write_checkpoint
from models import LLAMA_1B, TINY, Weight
from page_cache import cache_state
from priming import primed
from results import MIB, verdict

STAGING = "128MiB"
MOST_EXTRA_MIB = 256
MOST_COPY_RATIO = 1.15
MOST_VERIFY_RATIO = 1.3
TWO_RANKS = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]


def write_hybrid(folder: Path) -> Path:
    """3 GB of a Qwen3-Next, with linear attention and experts, as transformers saves it."""
    config = transformers.AutoConfig.for_model(
        "qwen3_next", num_hidden_layers=4, num_experts=96, num_key_value_heads=4, vocab_size=32768
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = [Weight(name, tuple(each.shape), None) for name, each in model.state_dict().items()]
    model.load_state_dict({each.name: each.values() for each in weights}, assign=True)
    model.save_pretrained(folder)
    os.sync()
    return folder


def seconds_of(*commands: list[str | Path]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


@dataclass(frozen=True)
class Bench:
    tpload: Path
    scratch: Path
    repeats: int
    primed_bytes: int

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def report(self) -> Any:
        return json.loads((self.scratch / "report.json").read_text())

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return [self.tpload, *arguments, "--report", self.scratch / "report.json"]

    def reshard(self, source: Path, out: Path, options: list[str]) -> float:
        return seconds_of(self.command("reshard", source, out, "--staging", STAGING, *options))

    def load(self, source: Path, *options: str) -> float:
        """The report's time, with the second pass of --verify added."""
        seconds_of([*TWO_RANKS, *self.command("load", source, "--device", "cpu", *options)])
        return float(self.report()["seconds"] + self.report()["phases"].get("verify", 0))

    def medians(self, source: Path, contenders: dict[str, Callable[[], float]]) -> list[float]:
        """Runs them in turn, each with a clean disk, a warm cache and equally ready memory."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        with cache_state(source, cold=False) as restore_cache:
            for repeat in range(self.repeats):
                for name in reversed(contenders) if repeat % 2 else contenders:
                    shutil.rmtree(self.out, ignore_errors=True)
                    os.sync()
                    restore_cache()
                    with primed(source, self.primed_bytes):
                        times[name].append(contenders[name]())
        for name, series in times.items():
            print(
                f"{name:36} median {statistics.median(series):.3f} s "
                f"(from {min(series):.3f} to {max(series):.3f})"
            )
        return [statistics.median(series) for series in times.values()]


def print_ratio(what: str, ratio: float, most: float) -> None:
    print(f"{what}: {ratio:.2f} (at most {most}: {verdict(ratio <= most)})\n", flush=True)


def compare_with_copy(bench: Bench, source: Path, tiny: Path, options: list[str]) -> None:
    peaks = []

    def reshard(checkpoint: Path) -> float:
        seconds = bench.reshard(checkpoint, bench.out, options)
        peaks.append(bench.report()["ranks"][0]["peak_rss"])
        return seconds

    def copy() -> float:
        return seconds_of(["cp", "-r", "--reflink=never", source, bench.out], ["sync"])

    shutil.rmtree(bench.out, ignore_errors=True)
    reshard(tiny)
    title = f"reshard {source.name} {' '.join(options)}"
    contenders = {title: lambda: reshard(source), "cp and sync": copy}
    resharding, copying = bench.medians(source, contenders)
    extra = (max(peaks) - peaks[0]) / MIB
    print(
        f"memory above an idle process: {extra:.0f} MiB "
        f"(at most {MOST_EXTRA_MIB}: {verdict(extra <= MOST_EXTRA_MIB)})"
    )
    print_ratio("time over that of cp and sync", resharding / copying, MOST_COPY_RATIO)


def compare_with_plain_load(bench: Bench, source: Path) -> None:
    contenders = {
        f"load {source.name}": lambda: bench.load(source),
        f"load {source.name} --verify": lambda: bench.load(source, "--verify"),
    }
    plain, verified = bench.medians(source, contenders)
    print_ratio("time over that of a plain load", verified / plain, MOST_VERIFY_RATIO)


def main() -> None:
    build = Path(os.environ.get("TPLOAD_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", choices=["ranks", "hf", "meta"], default="ranks")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="a folder on a real disk")
    arguments = parser.parse_args()
    print(f"{LLAMA_1B.tensor_bytes() / 1e9:.2f} GB of bf16, warm cache\n", flush=True)

    with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as folder:
        scratch = Path(folder)
        bench = Bench(build / "tpload", scratch, arguments.repeats, 2 * LLAMA_1B.tensor_bytes())
        source, tiny, saved = scratch / "llama", scratch / "tiny", scratch / "saved"
        write_checkpoint(source, LLAMA_1B, "safetensors", 1)
        write_checkpoint(tiny, TINY, "safetensors", 1)
        options = ["--to", arguments.to, "--tp", "1" if arguments.to == "hf" else "4"]
        compare_with_copy(bench, source, tiny, options)
        compare_with_plain_load(bench, source)

        bench.reshard(source, saved, ["--tp", "4"])
        seconds_of([bench.tpload, "verify", source, saved])
        shutil.rmtree(source)
        compare_with_plain_load(bench, saved)
        shutil.rmtree(saved)

        # Meta's format holds only Llamas.
        if arguments.to != "meta":
            compare_with_copy(bench, write_hybrid(scratch / "qwen3_next"), tiny, options)


if __name__ == "__main__":
    main()
