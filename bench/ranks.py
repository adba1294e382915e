"""Runs a function on every rank of a fresh torch process group."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device

    def cores(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.count)


def on_ranks(count: int, device: str, work: Callable[[Rank], Result]) -> list[Result]:
    # Each rank is a new process, forked from one that has done the slow imports.
    # Older Pythons do not pass sys.path to that one.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(count, context) as pool:
        futures = [pool.submit(_run, index, count, device, port, work) for index in range(count)]
        return [future.result() for future in futures]


def _run(index: int, count: int, kind: str, port: int, work: Callable[[Rank], Result]) -> Result:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))
    on_gpu = kind == "cuda"
    rank = Rank(index, count, torch.device("cuda", index) if on_gpu else torch.device("cpu"))
    torch.set_num_threads(rank.cores())
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=index, world_size=count)
    try:
        return work(rank)
    finally:
        dist.destroy_process_group()
