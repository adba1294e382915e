"""Where a load goes: host memory, the stand-in for the CUDA and NCCL runtimes, or a real GPU."""

import os
from dataclasses import dataclass, field

import pytest
import torch

from support.command import BUILD


@dataclass(frozen=True)
class Device:
    option: str
    transport: str
    environment: dict = field(default_factory=dict)
    real_gpus: int = 0

    def rank_environment(self, rank, ranks):
        if not 0 < self.real_gpus < ranks:
            return self.environment
        # NCCL refuses two ranks on one card unless it takes them for different hosts.
        return self.environment | {
            "NCCL_HOSTID": f"tpload-test-{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        }


CPU = Device("cpu", "mpi")


def stand_in(**environment):
    """The real CUDA and NCCL sources against a strict fake runtime. Not a GPU run."""
    folder = BUILD / "stand_in"
    if not folder.is_dir():
        pytest.skip("the build has no stand_in folder: it needs the CUDA toolkit and NCCL")
    defaults = {"LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    return Device("cuda", "nccl", defaults | environment)


def gpu():
    count = torch.cuda.device_count()
    if count == 0:
        pytest.skip("no GPU on this machine")
    return Device("cuda", "nccl", real_gpus=count)


def card():
    """For tests in which torch itself computes or talks on the GPU, which no rehearsal fakes."""
    if "TPLOAD_STAND_IN_GPUS" in os.environ:
        pytest.skip("the stand-in does not fake torch's own kernels or NCCL")
    return gpu()
