"""Other loaders. Each function is one rank's whole load, and ends with its slices in own memory."""

import bisect
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from packaging.version import Version
from safetensors import safe_open
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.device_mesh import init_device_mesh

from checkpoints import placement_of
from models import Weight
from ranks import Rank
from workloads import Job

# Done once here rather than in every rank, where it would take seconds of each run.
with contextlib.suppress(ImportError):
    import transformers
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.distributed.configuration_utils import DistributedConfig

Tensors = dict[str, torch.Tensor]
Load = Callable[[Job, dict[str, Weight], Rank], Tensors]


def copied(view: torch.Tensor, job: Job, rank: Rank) -> torch.Tensor:
    """One pass, which also casts and moves."""
    return view.to(
        rank.device, job.workload.dtype, copy=True, memory_format=torch.contiguous_format
    )


def kept(view: torch.Tensor, job: Job, rank: Rank) -> torch.Tensor:
    """Copies only a view of something larger, or what is not yet as wanted."""
    if view.untyped_storage().nbytes() > view.nbytes:
        return copied(view, job, rank)
    return view.to(rank.device, job.workload.dtype)


def still_in_files(tensors: Tensors, checkpoint: Path) -> list[str]:
    """The tensors that are only mappings of the checkpoint, and so have not been loaded."""
    edges: list[int] = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(checkpoint.resolve()) in line:
            edges += (int(edge, 16) for edge in line.split()[0].split("-"))
    return [name for name, each in tensors.items() if bisect.bisect(edges, each.data_ptr()) % 2]


def with_safetensors(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    tensors = {}
    for path in job.files():
        with safe_open(path, framework="pt") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)[weights[name].index(rank.index, rank.count)]
                tensors[name] = copied(view, job, rank)
    return tensors


def with_safetensors_pread(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    tensors = {}
    for path in job.files():
        with safe_open(path, framework="pt", device=str(rank.device), backend="pread") as file:
            for name in file.offset_keys():
                # get_slice would read all of it too, and reach a GPU without pinned memory.
                view = file.get_tensor(name)[weights[name].index(rank.index, rank.count)]
                tensors[name] = kept(view, job, rank)
    return tensors


def with_safetensors_prefetch(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    """All files load at once. A plan can only select rows, so columns are cut on the GPU."""
    indices = {name: weight.index(rank.index, rank.count) for name, weight in weights.items()}
    with contextlib.ExitStack() as stack:
        loaders = []
        for path in job.files():
            file: Any = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
            plan = {name: indices[name][0] for name in file.offset_keys()}
            loaders.append(stack.enter_context(file.prefetch(plan, device=str(rank.device))))
        return {
            name: kept(rows[(slice(None), *indices[name][1:])], job, rank)
            for loader in loaders
            for name, rows in loader
        }


def with_torch_load(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    files = job.files()
    each, sharers = max(1, len(files) // rank.count), max(1, rank.count // len(files))
    paths = files[rank.index // sharers * each :][:each]
    shards = [torch.load(path, mmap=True, weights_only=True) for path in paths]

    def joined(weight: Weight) -> torch.Tensor:
        parts = [shard[weight.name] for shard in shards]
        if weight.split_axis is None:
            return copied(parts[0], job, rank)
        parts = [part.chunk(sharers, weight.split_axis)[rank.index % sharers] for part in parts]
        return torch.cat([part.to(rank.device) for part in parts], weight.split_axis)

    return {name: joined(weight) for name, weight in weights.items()}


def with_dcp(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    mesh = init_device_mesh(rank.device.type, (rank.count,))
    state = {
        name: dtensor.empty(
            weight.shape,
            dtype=job.workload.dtype,
            device_mesh=mesh,
            placements=placement_of(weight),
        )
        for name, weight in weights.items()
    }
    folder, native = str(job.checkpoint), job.workload.form == "dcp"
    reader = None if native else HuggingFaceStorageReader(folder, thread_count=rank.cores())
    dcp.load(state, checkpoint_id=folder, storage_reader=reader)  # type: ignore[attr-defined]
    return {name: each.to_local() for name, each in state.items()}


def with_transformers(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    transformers.logging.disable_progress_bar()
    # The whole plan, since in transformers 5.17 a given one replaces the model's own.
    plan = {f"model.{name}": style for name, style in LlamaConfig.base_model_tp_plan.items()}
    plan |= {"model.embed_tokens": "embedding_rowwise", "lm_head": "colwise_gather_output"}
    alone_on_a_gpu = job.device == "cuda" and rank.count == 1
    model = LlamaForCausalLM.from_pretrained(
        job.checkpoint,
        dtype=job.workload.dtype,
        use_kernels=False,  # Or newer versions fetch them while the clock runs.
        device_map=rank.device if alone_on_a_gpu else None,
        distributed_config=None
        if alone_on_a_gpu
        else DistributedConfig(tp_size=rank.count, tp_plan=plan),
    )
    tensors = {
        name: kept(each.to_local() if isinstance(each, dtensor.DTensor) else each, job, rank)
        for name, each in model.state_dict().items()
    }
    for name in still_in_files(tensors, job.checkpoint):
        tensors[name] = copied(tensors[name], job, rank)
    return tensors


def with_fastsafetensors(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    import fastsafetensors

    if job.device == "cuda" and not job.workload.cold:
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"  # By default it passes the page cache by.
    loader = fastsafetensors.SafeTensorsFileLoader(dist.group.WORLD, str(rank.device), nogds=True)
    paths = [str(path) for path in job.files()]
    loader.add_filenames({reader: paths[reader :: rank.count] for reader in range(rank.count)})
    buffers = loader.copy_files_to_device()
    tensors = {}
    for name, weight in weights.items():
        axis = -1 if weight.split_axis is None else weight.split_axis
        tensors[name] = kept(buffers.get_sharded(name, axis), job, rank)
    buffers.close()
    loader.close()
    return tensors


def with_runai(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    import runai_model_streamer

    # On GPUs, its ranks share the reading.
    together = rank.device.type == "cuda" and rank.count > 1
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(
            [str(path) for path in job.files()],
            device=str(rank.device),
            is_distributed=together,
            owned=False,
        )
        return {
            name: copied(whole[weights[name].index(rank.index, rank.count)], job, rank)
            for name, whole in streamer.get_tensors()
        }


def with_instanttensor(job: Job, weights: dict[str, Weight], rank: Rank) -> Tensors:
    import instanttensor

    # Its default passes the page cache by, and it advises the other for files that are cached.
    backend = None if job.workload.cold else instanttensor.BackendPolicy.BUFFERED
    paths = [str(path) for path in job.files()]
    group = dist.group.WORLD if rank.count > 1 else None
    with instanttensor.safe_open(
        paths, "pt", rank.device, process_group=group, copy=False, backend=backend
    ) as file:
        return {
            name: copied(whole[weights[name].index(rank.index, rank.count)], job, rank)
            for name, whole in file.tensors()
        }


@dataclass(frozen=True)
class Peer:
    name: str
    load: Load
    forms: tuple[str, ...] = ("safetensors",)
    module: str = "torch"
    oldest: str = "0"
    """The module's first version that has what `load` uses."""
    needs_gpu: bool = False
    takes_experts: bool = True

    def why_not(self, job: Job) -> str | None:
        """For a job in one of its formats."""
        if self.needs_gpu and job.device != "cuda":
            return "needs a GPU"
        if find_spec(self.module) is None:
            return f"{self.module} is not installed; see bench/requirements.txt"
        if Version(metadata.version(self.module)) < Version(self.oldest):
            return f"needs {self.module} {self.oldest} or later; see bench/requirements.txt"
        if job.workload.model.experts and not self.takes_experts:
            return "stacks the experts, so its slices are others"
        return None


SAFETENSORS = Peer("safetensors", with_safetensors, module="safetensors")
TORCH_LOAD = Peer("torch.load", with_torch_load, ("pth",))
# Those made for GPUs come first, since a time limit cuts off the last.
PEERS = [
    Peer("InstantTensor", with_instanttensor, module="instanttensor", needs_gpu=True),
    Peer(
        "safetensors prefetch",
        with_safetensors_prefetch,
        module="safetensors",
        oldest="0.9.0rc1",
        needs_gpu=True,
    ),
    Peer("fastsafetensors", with_fastsafetensors, module="fastsafetensors"),
    Peer("Run:ai streamer", with_runai, module="runai_model_streamer"),
    SAFETENSORS,
    TORCH_LOAD,
    Peer("transformers", with_transformers, module="transformers", takes_experts=False),
    Peer("torch DCP", with_dcp, ("safetensors", "dcp")),
    Peer("safetensors pread", with_safetensors_pread, module="safetensors", oldest="0.8"),
]
