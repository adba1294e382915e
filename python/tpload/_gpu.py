"""What the extension asks of torch's CUDA side. src/python/caller.cpp calls these."""

from __future__ import annotations

import torch

from tpload._slots import device_numbered, dtype_named


def current_gpu() -> int | None:
    """None if this thread was never put on one. Asking starts no CUDA."""
    if not torch.cuda.is_initialized():
        return None
    gpu = torch.cuda.current_device()
    # GPU 0 is also the default, and `set_device(0)` leaves a context there.
    return gpu if gpu != 0 or torch._C._cuda_hasPrimaryContext(0) else None


def allocate(gpu: int, types: list[tuple[str, list[int]]]) -> list[torch.Tensor] | None:
    device = device_numbered(gpu)
    try:
        return [torch.empty(shape, dtype=dtype_named(name), device=device) for name, shape in types]
    except torch.OutOfMemoryError:
        return None


def cache(gpu: int) -> tuple[int, bool]:
    """The bytes that torch holds idle, and whether it cuts up blocks of any size."""
    if not torch.cuda.is_initialized():
        torch.cuda.init()
    stats = torch.cuda.memory_stats(gpu)
    idle = stats["reserved_bytes.all.current"] - stats["allocated_bytes.all.current"]
    return idle, stats["max_split_size"] <= 0


def current_stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream
