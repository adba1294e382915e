"""What tpload aims at, as ratios within one run."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from contenders import Limit
from peers import SAFETENSORS, TORCH_LOAD
from results import MIB, Result, verdict
from startup import IMPORT_TORCH


@dataclass(frozen=True)
class Target:
    what: str
    measured: float | None
    """None if what it is compared with did not run."""
    least: float | None = None
    most: float | None = None

    def met(self) -> bool | None:
        if self.measured is None:
            return None
        return (
            self.measured >= (self.least or 0) if self.most is None else self.measured <= self.most
        )

    def __str__(self) -> str:
        bound = f"at least {self.least}" if self.most is None else f"at most {self.most}"
        if self.measured is None:
            return f"{self.what:68}{'':7}  {bound:14}not judged: nothing to compare with"
        return f"{self.what:68}{self.measured:7.3f}  {bound:14}{verdict(bool(self.met()))}"


def _over_limit(result: Result, most: float) -> Target:
    ratio = result.median() / result.median(Limit.name) if Limit.name in result.seconds else None
    return Target(f"{result.title}: time / the limit's", ratio, most=most)


def _speedup(result: Result, other: str, least: float) -> Target:
    ratio = result.median(other) / result.median() if other in result.seconds else None
    return Target(f"{result.title}: speed / that of {other}", ratio, least=least)


def host_targets(results: dict[str, Result]) -> Iterator[Target]:
    for key, most, peer, least in [
        ("warm", 1.15, SAFETENSORS, 3.5),
        ("merge", 1.15, TORCH_LOAD, 3.5),
        ("cast", 1.3, SAFETENSORS, 4),
    ]:
        if result := results.get(key):
            yield _over_limit(result, most)
            if peer.name in result.seconds:
                yield _speedup(result, peer.name, least)
    if result := results.get("cold"):
        yield _speedup(result, Limit.name, 0.9)
    if result := results.get("exchange"):
        yield _over_limit(result, 1.3)
    for key, base, bound in [
        ("experts", "large-experts", 1.3),
        ("experts", "tenth-tensors", 11),
        ("warm", "tenth-bytes", 11),
    ]:
        if key in results and base in results:
            ratio = results[key].median() / results[base].median()
            yield Target(f"{results[key].title} / {results[base].title}", ratio, most=bound)
    for result in results.values():
        yield from (_speedup(result, best, 1) for best in result.peers()[:1])


def gpu_targets(results: dict[str, Result]) -> Iterator[Target]:
    for size in ["-8b", ""]:
        warm, cast, cold = (results.get(kind + size) for kind in ["warm", "cast", "cold"])
        if warm:
            yield _speedup(warm, Limit.name, 0.9)
            yield _speedup(warm, next(iter(warm.peers()), "the best peer"), 1.2)
        if cast:
            ratio = cast.median() / warm.median() if warm else None
            yield Target(f"{cast.title}: time / a plain load's", ratio, most=1.1)
        if cold:
            yield _speedup(cold, Limit.name, 0.9)
    for result in results.values():
        if result.gpu_overhead_bytes is not None:
            what = f"{result.title}: MiB of GPU memory beyond the weights"
            yield Target(what, result.gpu_overhead_bytes / MIB, most=512)


def startup_targets(seconds: dict[str, list[float]]) -> Iterator[Target]:
    medians = {name: statistics.median(series) for name, series in seconds.items()}
    for name in ["tpload inspect", "tpload plan"]:
        yield Target(f"{name}: seconds", medians[name], most=0.1)
    ratio = medians["tpload load"] / medians[IMPORT_TORCH]
    yield Target(f"tpload load / {IMPORT_TORCH}", ratio, most=1)
