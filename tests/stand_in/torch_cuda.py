"""Fakes as much of torch's CUDA surface as tpload, its tests and its benchmark use. Not a GPU.

A "CUDA" tensor is a CPU tensor whose memory is lent to the stand-in, which LD_LIBRARY_PATH selects.
Torch's own operations on it run at once, so its streams are always idle. `install()` lasts for the
process, and reaches every thread.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "stand-in (not a GPU)"
POISON = 0xA5
FACTORIES = ["arange", "empty", "empty_strided", "full", "ones", "rand", "randn", "tensor", "zeros"]
LIKE_FACTORIES = ["empty_like", "full_like", "ones_like", "zeros_like"]
CROSS_DEVICES = {"copy_", "__getitem__", "__setitem__", "view_as"}

_host_to = torch.Tensor.to
_as_host = torch._C.DisableTorchFunctionSubclass


@dataclass
class Cache:
    """Like torch's allocator, it keeps what is freed until it is emptied."""

    allocated: int = 0
    reserved: int = 0
    most_allocated: int = 0
    most_reserved: int = 0

    def add(self, size):
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        self.most_allocated = max(self.most_allocated, self.allocated)
        self.most_reserved = max(self.most_reserved, self.reserved)


_caches = defaultdict(Cache)
_contexts = set()
_thread = threading.local()
_state = SimpleNamespace(initialized=False)


@functools.cache
def _stand_in():
    library = ctypes.CDLL("libtpload_cuda.so")
    library.tpload_stand_in_lend.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int64]
    library.tpload_stand_in_reclaim.argtypes = [ctypes.c_void_p]
    return library


def device_count():
    installed = int(os.environ.get("TPLOAD_STAND_IN_GPUS") or 8)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return installed
    cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return len(list(itertools.takewhile(lambda c: c.isdigit() and int(c) < installed, cards)))


def _capacity():
    return int(os.environ.get("TPLOAD_STAND_IN_MEMORY") or 16 << 30)


def init():
    if device_count() == 0:
        raise RuntimeError("No CUDA GPUs are available")
    _state.initialized = True


def current_device():
    init()
    return getattr(_thread, "device", 0)


def _index(device=None):
    index = None if device is None else device
    if not isinstance(index, int | None):
        index = torch.device(device).index
    return current_device() if index is None else index


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _make_context(index):
    init()
    if not 0 <= index < device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    _contexts.add(index)


def _select(index):
    _thread.device = index
    _stand_in().cudaSetDevice(index)


def set_device(device):
    index = _index(device)
    _make_context(index)
    _select(index)


class OnDevice:
    """A class, since torch asks whether an argument is a `torch.cuda.device`."""

    def __init__(self, device):
        self.idx = _index(device)

    def __enter__(self):
        self._before = current_device()
        _select(self.idx)

    def __exit__(self, *_):
        _select(self._before)


def _lend(tensor, index):
    """The same memory, as a tensor of that GPU."""
    with _as_host():
        storage = tensor.untyped_storage()
        if not hasattr(storage, "gpu"):
            _make_context(index)
            address, size = storage.data_ptr(), storage.nbytes()
            if _caches[index].allocated + size > _capacity():
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            storage.gpu = index
            if size > 0:
                _caches[index].add(size)
                _stand_in().tpload_stand_in_lend(index, address, size)
                weakref.finalize(storage, _reclaim, index, address, size).atexit = False
        return tensor if isinstance(tensor, LentTensor) else tensor.as_subclass(LentTensor)


def _reclaim(index, address, size):
    _caches[index].allocated -= size
    _stand_in().tpload_stand_in_reclaim(address)


class LentTensor(torch.Tensor):
    is_cuda = True
    is_cpu = False

    @property
    def device(self):
        return torch.device("cuda", self.get_device())

    def get_device(self):
        with _as_host():
            return self.untyped_storage().gpu

    def cpu(self):
        return self.to("cpu")

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def record_stream(self, stream):
        stream.in_use.append(self)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        with _as_host():
            devices = {each.device for each in given if each.dim() > 0}
            if len(devices) > 1 and function.__name__ not in CROSS_DEVICES:
                raise RuntimeError(f"Expected all tensors to be on the same device: {devices}")
            result = function(*args, **(kwargs or {}))
        index = next(each for each in given if isinstance(each, cls)).get_device()

        def placed(tensor):
            return tensor if any(tensor is each for each in given) else _lend(tensor, index)

        return tree_map_only(torch.Tensor, placed, result)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = device or tensor.device
    if device.type == "cuda":
        device = torch.device("cuda", _index(device))
    elif not isinstance(tensor, LentTensor):
        return _host_to(tensor, *args, copy=copy, **kwargs)
    with _as_host():
        moved = _host_to(
            tensor,
            "cpu" if device.type == "cuda" else device,
            dtype,
            copy=copy or device != tensor.device,
            memory_format=memory_format or torch.preserve_format,
        )
    return _lend(moved, device.index) if device.type == "cuda" else moved


def _factory(make, like=False):
    @functools.wraps(make)
    def make_anywhere(*args, device=None, pin_memory=False, **kwargs):
        if device is None and like and isinstance(args[0], LentTensor):
            device = args[0].device
        if _is_cuda(device):
            with _as_host():
                tensor = make(*args, device="cpu", **kwargs)
            if make.__name__.startswith("empty"):
                tensor.untyped_storage().fill_(POISON)
            return _lend(tensor, _index(device))
        with _as_host() if like and isinstance(args[0], LentTensor) else contextlib.nullcontext():
            return make(*args, **kwargs, **({} if device is None else {"device": device}))

    return make_anywhere


def memory_stats(device=None):
    if not _state.initialized:
        return {}
    cache = _caches[_index(device)]
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    limit = re.search(r"max_split_size_mb:(\d+)", settings)
    return {
        "allocated_bytes.all.current": cache.allocated,
        "allocated_bytes.all.peak": cache.most_allocated,
        "reserved_bytes.all.current": cache.reserved,
        "reserved_bytes.all.peak": cache.most_reserved,
        "max_split_size": int(limit[1]) << 20 if limit else -1,
    }


def _statistic(key):
    return lambda device=None: memory_stats(device).get(key, 0)


def empty_cache():
    for cache in _caches.values():
        cache.reserved = cache.allocated


def reset_peak_memory_stats(device=None):
    cache = _caches[_index(device)]
    cache.most_allocated, cache.most_reserved = cache.allocated, cache.reserved


def mem_get_info(device=None):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with OnDevice(device):
        _stand_in().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


class Stream:
    cuda_stream = 0

    def __init__(self, device=None):
        self.device = torch.device("cuda", _index(device))
        self.in_use = []

    def wait_stream(self, other):
        """No stream of torch's ever has work pending."""

    def synchronize(self):
        _make_context(self.device.index)
        self.in_use.clear()


def _over_gloo(make_group):
    """Torch's own NCCL needs a card; to gloo, lent tensors are host tensors."""

    @functools.wraps(make_group)
    def make(*args, device_id=None, **kwargs):
        def swapped(value):
            return "gloo" if isinstance(value, str) and value.endswith("nccl") else value

        return make_group(*map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()})

    return make


@functools.cache
def install():
    fakes = {
        "Stream": Stream,
        "_sleep": lambda cycles: None,
        "current_device": current_device,
        "current_stream": Stream,
        "device": OnDevice,
        "device_count": device_count,
        "empty_cache": empty_cache,
        "get_device_name": lambda device=None: NAME,
        "get_device_properties": lambda device=None: SimpleNamespace(is_integrated=False),
        "init": init,
        "is_available": lambda: device_count() > 0,
        "is_initialized": lambda: _state.initialized,
        "max_memory_allocated": _statistic("allocated_bytes.all.peak"),
        "max_memory_reserved": _statistic("reserved_bytes.all.peak"),
        "mem_get_info": mem_get_info,
        "memory_allocated": _statistic("allocated_bytes.all.current"),
        "memory_reserved": _statistic("reserved_bytes.all.current"),
        "memory_stats": memory_stats,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "set_device": set_device,
        "stream": lambda stream: OnDevice(stream.device),
        "synchronize": lambda device=None: Stream(device).synchronize(),
    }
    for name, fake in fakes.items():
        setattr(torch.cuda, name, fake)
    torch.backends.cuda.is_built = lambda: True
    torch._C._cuda_hasPrimaryContext = _contexts.__contains__
    for name in FACTORIES + LIKE_FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name), like=name in LIKE_FACTORIES))
    torch.Tensor.to = _to
    torch.Tensor.cuda = lambda tensor, device=None: tensor.to(torch.device("cuda", _index(device)))
    dist.init_process_group = _over_gloo(dist.init_process_group)
    dist.new_group = _over_gloo(dist.new_group)
