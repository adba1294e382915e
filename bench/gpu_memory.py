"""How much GPU memory a load takes beyond its weights, as the driver counts it."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch

from contenders import with_tpload
from ranks import Rank
from workloads import Job

POLL_SECONDS = 0.002


def bytes_beyond_weights(job: Job, rank: Rank) -> int:
    """In a load of its own, since the polling could slow a timed one."""

    def free_bytes() -> int:
        return torch.cuda.mem_get_info(rank.device)[0]

    def watch() -> int:
        least = free_bytes()
        while not done.wait(POLL_SECONDS):
            least = min(least, free_bytes())
        return min(least, free_bytes())

    before, done = free_bytes(), Event()
    with ThreadPoolExecutor(1) as thread:
        least_free = thread.submit(watch)
        try:
            weights = with_tpload(job, rank)
        finally:
            done.set()
    return before - least_free.result() - sum(each.nbytes for each in weights.values())
