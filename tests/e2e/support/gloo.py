"""Runs a function on real torch.distributed ranks, for writers that need a process group."""

import multiprocessing
import os
import tempfile

import torch.distributed as dist


def on_gloo_ranks(count, work, *arguments, deadline=120):
    """The ranks are forks, which spares each of them the imports."""

    def run_rank(rank, meeting_place):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=count)
        work(*arguments)
        dist.barrier()

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [fork.Process(target=run_rank, args=(r, f"{scratch}/store")) for r in range(count)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(deadline)
            rank.kill()
        assert [rank.exitcode for rank in ranks] == [0] * count
