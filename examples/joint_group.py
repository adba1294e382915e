"""One torch group over two jobs that were started apart, for train.py and serve.py."""

import torch.distributed as dist


def joint_group(address: str, rank: int, size: int) -> dist.ProcessGroup:
    """Its rank 0 listens at `address`. tpload needs only the group's store, and no back end."""
    host, port = address.rsplit(":", 1)
    store = dist.TCPStore(host, int(port), size, is_master=rank == 0)  # type: ignore[attr-defined]
    return dist.ProcessGroup(store, rank, size)
