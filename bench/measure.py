"""Times one workload's contenders in turn, within the time that it is given."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bits import Fingerprints, expected_fingerprints, require_equal
from contenders import Contender, Limit, PeerContender, Run, Tpload
from gpu_memory import bytes_beyond_weights
from page_cache import cache_state
from peers import Peer
from priming import primed
from ranks import LoadError, on_ranks
from results import Result
from workloads import Job

PEER_SECONDS = 12
"""A peer's runs on one workload end once they have taken this long together."""
PEERS_SHARE = 0.6
"""Of a workload's time. The rest is kept for repeating tpload and the limit."""
HUNG_AFTER = 4
"""Times as long as the contender's previous run."""
PRIMED_FOR_A_GPU = 2 << 30
"""Host memory then only holds what is on its way."""


def measure(
    job: Job, tpload: Contender, peers: list[Peer], repeats: int, due: float, deadline: float
) -> Result:
    """Both times are time.monotonic's. Only first runs of tpload and the limit may pass `due`."""
    result = Result(job.title(), job.workload.model.tensor_bytes(), job.workload.cold)
    contenders: list[Contender] = [tpload, Limit()]
    for peer in peers:
        if reason := peer.why_not(job):
            result.not_run[peer.name] = reason
        else:
            contenders.append(PeerContender(peer))
    expected = expected_fingerprints(job.workload.model, job.workload.dtype, job.ranks)
    with cache_state(job.checkpoint, job.workload.cold) as restore_cache:
        runs = Runs(job, result, expected, restore_cache)
        for contender in contenders[:2]:
            runs.add(contender, deadline - time.monotonic())
        if Tpload.name in result.not_run:
            return result
        if job.device == "cuda" and not job.workload.cold:
            runs.watch_gpu_memory(deadline - time.monotonic())
        runs.try_peers(contenders[2:], time.monotonic() + PEERS_SHARE * (due - time.monotonic()))
        for repeat in range(1, repeats):
            for contender in reversed(contenders) if repeat % 2 else contenders:
                runs.repeat(contender, due)
    return result


@dataclass
class Runs:
    job: Job
    result: Result
    expected: list[Fingerprints]
    restore_cache: Callable[[], None]
    last_took: dict[str, float] = field(default_factory=dict)
    """By contender, with starting its processes."""

    def add(self, contender: Contender, seconds: float) -> None:
        """A first run's bits are checked. A contender that fails once has no times at all."""
        name, start = contender.name, time.monotonic()
        size = 2 * self.result.tensor_bytes
        with self._noting_failure(name):
            if seconds <= 0:
                raise LoadError("no time was left for it; raise --seconds")
            self.restore_cache()
            most = PRIMED_FOR_A_GPU if self.job.device == "cuda" else size
            with primed(self.job.checkpoint, min(size, most)):
                run = contender.load(self.job, name not in self.result.seconds, seconds)
            if run.held is not None:
                require_equal(run.held, self.expected)
            self._record(name, run)
        self.last_took[name] = time.monotonic() - start

    def try_peers(self, peers: list[Contender], end: float) -> None:
        for peer in peers:
            # So that one that hangs leaves the others some time.
            self.add(peer, (end - time.monotonic()) / (1 if peer is peers[-1] else 2))

    def repeat(self, contender: Contender, due: float) -> None:
        """Unless it has failed, has had its share, or would not end in time."""
        seconds = self.result.seconds.get(contender.name)
        if not seconds or (isinstance(contender, PeerContender) and sum(seconds) >= PEER_SECONDS):
            return
        left, took = due - time.monotonic(), self.last_took[contender.name]
        if took < left:
            self.add(contender, max(left, HUNG_AFTER * took))

    def watch_gpu_memory(self, seconds: float) -> None:
        work = functools.partial(bytes_beyond_weights, self.job)
        with self._noting_failure(Tpload.name):
            self.result.gpu_overhead_bytes = max(on_ranks(self.job.ranks, "cuda", work, seconds))

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            self.result.seconds.pop(name, None)
            self.result.not_run[name] = str(error)

    def _record(self, name: str, run: Run) -> None:
        result = self.result
        result.seconds.setdefault(name, []).append(run.seconds)
        if not run.report:
            return
        result.reports.append(run.report)
        result.bytes_read = max(result.bytes_read, run.report["bytes_read"])
        # A checked run also saves the weights, which takes memory of its own.
        for rank in run.report["ranks"] if self.job.device == "cpu" and run.held is None else []:
            overhead = rank["peak_rss"] - rank["bytes_placed"]
            result.overhead_bytes = max(result.overhead_bytes, overhead)
