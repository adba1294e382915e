"""What a run of the benchmark measured, and its tables."""

import statistics
import sys
from dataclasses import dataclass, field
from typing import Any

from contenders import Limit, Tpload

MIB = 1 << 20


@dataclass
class Result:
    """One workload."""

    title: str
    tensor_bytes: int = 0
    cold: bool = False
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """By contender."""
    not_run: dict[str, str] = field(default_factory=dict)
    """The reason, by contender."""
    bytes_read: int = 0
    """By tpload."""
    overhead_bytes: int = 0
    """The most host memory that a rank of tpload used beyond its weights, loading to the host."""
    gpu_overhead_bytes: int | None = None
    """The same for GPU memory, without the CUDA context."""
    reports: list[dict[str, Any]] = field(default_factory=list)
    """tpload's own, of each run."""

    def median(self, contender: str = Tpload.name) -> float:
        return statistics.median(self.seconds[contender])

    def peers(self) -> list[str]:
        """The fastest first."""
        return sorted(self.seconds.keys() - {Tpload.name, Limit.name}, key=self.median)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def spread(seconds: list[float]) -> str:
    if len(seconds) == 1:
        return f"{seconds[0]:.2f}"
    digits = 2 if min(seconds) >= 0.2 else 3
    median, least, most = (f"{pick(seconds):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least} to {most})"


def print_result(result: Result) -> None:
    print(f"\n{result.title}: {result.tensor_bytes / 1e9:.2f} GB")
    print(f"  {'':22}{'median s (range)':26}{'runs':>5}{'GB/s':>6}{'/ tpload':>10}")
    loaded = Tpload.name in result.seconds
    for name in sorted(result.seconds, key=result.median):
        median, seconds = result.median(name), result.seconds[name]
        rate = result.tensor_bytes / median / 1e9
        ratio = f"{median / result.median():10.2f}" if loaded else ""
        print(f"  {name:22}{spread(seconds):26}{len(seconds):5}{rate:6.2f}{ratio}")
    for name, reason in result.not_run.items():
        print(f"  {name:22}not run: {reason}")
    if loaded:
        print(f"  {_costs(result)}")
    sys.stdout.flush()


def _costs(result: Result) -> str:
    text = f"tpload read {result.bytes_read / result.tensor_bytes:.3f} times the tensors' bytes"
    if result.cold:
        from_disk = min(report["bytes_from_storage"] for report in result.reports)
        text += f", {from_disk / result.tensor_bytes:.3f} times from the disk"
    if result.gpu_overhead_bytes is not None:
        text += f", and a GPU held {result.gpu_overhead_bytes / MIB:.0f} MiB beyond its weights"
    elif result.overhead_bytes:
        text += f", and a rank took {result.overhead_bytes / MIB:.0f} MiB beyond its weights"
    return text
