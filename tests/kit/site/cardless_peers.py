"""The peers' native readers need a card. These patches put host reads under their real Python."""

import contextlib
import functools
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist


def patch_fastsafetensors():
    from fastsafetensors import SafeTensorsFileLoader
    from fastsafetensors.copier import nogds

    start = SafeTensorsFileLoader.__init__

    @functools.wraps(start)
    def start_on_the_host(loader, group, device, **options):
        assert torch.device(device) == torch.device("cuda", torch.cuda.current_device())
        start(loader, group, "cpu", **options)

    SafeTensorsFileLoader.__init__ = start_on_the_host
    nogds.resolve_runtime_lib_name = lambda framework: ""


def patch_instanttensor():
    from instanttensor import _C

    def open_files(paths, _gpu, _communicator, *settings):
        offsets = settings[-2]  # Each file's tensors, and then its end.
        starts = [this for this, after in pairwise(offsets) if this[0] == after[0]]
        return [Path(path).read_bytes() for path in paths], starts

    def get_tensor(handle, index, size):
        files, starts = handle
        file, offset = starts[index]
        return torch.frombuffer(bytearray(files[file][offset:][:size]), dtype=torch.int8)

    _C.open, _C.get_dl_tensor, _C.close = open_files, get_tensor, lambda handle: None
    dist.ProcessGroupGloo._comm_ptr = lambda backend: 0


def patch_runai():
    """It then reads into host memory and copies up, as for a device that it does not know."""
    from runai_model_streamer.file_streamer import device_support

    device_support._SUPPORTED.clear()


def patch_safetensors():
    from safetensors import safe_open

    def prefetch(file, plan, *, device):
        assert torch.device(device) == torch.device("cuda", torch.cuda.current_device())
        loaded = ((name, file.get_slice(name)[rows].to(device)) for name, rows in plan.items())
        return contextlib.closing(loaded)

    safe_open.prefetch = prefetch
