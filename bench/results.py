"""What a run of the benchmark measured, and its tables."""

import statistics
from dataclasses import dataclass, field

from contenders import Limit, Tpload

MIB = 1 << 20


@dataclass
class Result:
    """One workload."""

    title: str
    tensor_bytes: int = 0
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """By contender."""
    not_run: dict[str, str] = field(default_factory=dict)
    """The reason, by contender."""
    bytes_read: int = 0
    """By tpload."""
    overhead_bytes: int = 0
    """The most host memory that a rank of tpload used beyond its weights."""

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
    print(f"  {'':18}{'median s (range)':26}{'runs':>5}{'GB/s':>6}{'/ tpload':>10}")
    for name in sorted(result.seconds, key=result.median):
        median = result.median(name)
        rate, ratio = result.tensor_bytes / median / 1e9, median / result.median()
        seconds = result.seconds[name]
        print(f"  {name:18}{spread(seconds):26}{len(seconds):5}{rate:6.2f}{ratio:10.2f}")
    for name, reason in result.not_run.items():
        print(f"  {name:18}not run: {reason}")
    print(
        f"  tpload read {result.bytes_read / result.tensor_bytes:.3f} times the tensors' bytes, "
        f"and a rank took {result.overhead_bytes / MIB:.0f} MiB beyond its weights",
        flush=True,
    )
