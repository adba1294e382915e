"""Runs a function on every rank of a fresh torch process group."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

Result = TypeVar("Result")


class LoadError(Exception):
    """A contender crashed, overran its time, or loaded the wrong bits."""


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device

    def cores(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.count)


def on_ranks(
    count: int, device: str, work: Callable[[Rank], Result], seconds: float = float("inf")
) -> list[Result]:
    """On a GPU, `work` finds its CUDA context made. No rank outlives `seconds`, or a failed one."""
    # Each rank is a new process, forked from one that has done the slow imports.
    # Older Pythons do not pass sys.path to that one.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    # Or an import that asks whether there is a GPU would leave CUDA unusable after the fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["contenders"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, device, port, work, folder)
        _wait(
            start_processes(_run, arguments, count, join=False, start_method="forkserver"), seconds
        )
        return [pickle.loads(Path(folder, str(index)).read_bytes()) for index in range(count)]


def timed(rank: Rank, work: Callable[[], Result]) -> tuple[list[float], Result]:
    """The ranks meet over gloo, so NCCL's start counts for whoever uses it."""
    dist.all_reduce(torch.zeros(1))
    start = time.monotonic()
    result = work()
    if rank.device.type == "cuda":
        torch.cuda.synchronize()
    end = time.monotonic()
    dist.all_reduce(torch.zeros(1))  # Leaving early would free a core for the ranks still loading.
    return [start, end], result


def span(times: list[list[float]]) -> float:
    """From the first rank's start to the last one's end."""
    return max(end for _, end in times) - min(start for start, _ in times)


def _wait(ranks: Any, seconds: float) -> None:
    end = time.monotonic() + seconds
    try:
        while not ranks.join(timeout=0.5):
            if time.monotonic() > end:
                raise LoadError(f"not done in {seconds:.0f} s")
    except ProcessException as error:
        print(error, file=sys.stderr, flush=True)
        raise LoadError(_cause(str(error))) from None
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()


def _cause(traceback: str) -> str:
    """The exception's own first line, which follows the last frame."""
    after_frames = traceback.strip().rpartition("\n  File ")[2].splitlines()
    return next((line for line in after_frames[1:] if line[:1].strip()), after_frames[0])


def _run(
    index: int, count: int, kind: str, port: int, work: Callable[[Rank], object], folder: str
) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))
    on_gpu = kind == "cuda"
    rank = Rank(index, count, torch.device("cuda", index) if on_gpu else torch.device("cpu"))
    torch.set_num_threads(rank.cores())
    if on_gpu:
        torch.cuda.set_device(rank.device)
        torch.zeros(1, device=rank.device)
        torch.cuda.synchronize()
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=index, world_size=count)
    Path(folder, str(index)).write_bytes(pickle.dumps(work(rank)))
    dist.destroy_process_group()
