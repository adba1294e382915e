"""Sorts the keywords of `from_pretrained` by who they are for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from tpload._errors import RequestError
from tpload._options import Options
from tpload._slots import castable_named

FOR_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
FOR_THE_FILES = ("subfolder", "variant", "use_safetensors", "tqdm_class", "code_revision")
FOR_THE_MODEL = (
    "allow_all_kernels",
    "attn_implementation",
    "device_map",
    "device_mesh",
    "disable_mmap",
    "distributed_config",
    "dtype",
    "experts_implementation",
    "fusion_config",
    "generation_config",
    "ignore_mismatched_sizes",
    "kernel_config",
    "kernels_mode",
    "key_mapping",
    "low_cpu_mem_usage",
    "max_memory",
    "offload_buffers",
    "offload_folder",
    "offload_state_dict",
    "output_loading_info",
    "quantization_config",
    "trust_remote_code",
    "use_kernels",
    "weights_only",
)
FOR_THE_MESH = ("tp_plan", "tp_size", "pp_size", "expert_parallel")
SYNONYMS = {
    "torch_dtype": "dtype",
    "offload_dir": "offload_folder",
    "tp": "tp_size",
    "pp": "pp_size",
    "device": "device_map",
}
REFUSED = {
    "state_dict": "the weights come from the checkpoint; use transformers for those in memory",
    "gguf_file": "tpload reads no GGUF; use transformers",
    "adapter_kwargs": "merge the adapter with adapters=, or call load_adapter on the result",
    "adapter_name": "merge the adapter with adapters=, or call load_adapter on the result",
    "from_tf": "tpload reads only torch's checkpoints",
    "from_flax": "tpload reads only torch's checkpoints",
    "layout": "the model decides its layout; drop it",
    "uneven": "the model's tp plan decides its slices; drop it",
    "no_split": "the model's _no_split_modules decide; pass a device_map of your own",
}


class Keywords:
    def __init__(self, given: Mapping[str, Any]) -> None:
        left = _in_transformers_terms(given)

        def take(names: Any) -> dict[str, Any]:
            taken = {name: left.pop(name) for name in names if name in left}
            return {name: value for name, value in taken.items() if value is not None}

        for name, value in take(REFUSED).items():
            if value is not False:
                raise RequestError(f"from_pretrained cannot honour {name}: {REFUSED[name]}")
        self.config = left.pop("config", None)
        self.hub = take(FOR_THE_HUB)
        self.files = take(FOR_THE_FILES)
        self.model = take(FOR_THE_MODEL)
        mesh = take(FOR_THE_MESH)
        self.options = take(Options.__annotations__)
        self.others = left
        """Overrides of the config, or arguments of the model's class."""
        self._settle_mesh(mesh)
        if "dtype" in self.model:
            self.model["dtype"] = castable_named(self.model["dtype"]) or self.model["dtype"]
        if "reserve" in self.options and isinstance(self.model.get("device_map"), str):
            raise RequestError(
                "from_pretrained cannot honour reserve when transformers makes the device map; "
                "take it off max_memory"
            )

    def names_adapters(self) -> bool:
        return any(self.options.get(name) for name in ("adapter", "adapters"))

    def _settle_mesh(self, mesh: dict[str, Any]) -> None:
        from transformers.distributed.configuration_utils import DistributedConfig

        if mesh.pop("expert_parallel", False):
            mesh |= {"tp_plan": mesh.get("tp_plan", "auto"), "enable_expert_parallel": True}
        if not mesh:
            return
        if "distributed_config" in self.model:
            raise RequestError(f"pass either distributed_config or {', '.join(mesh)}, not both")
        if "tp_plan" in mesh and "tp_size" not in mesh:
            mesh["tp_size"] = max(_world_size() // mesh.get("pp_size", 1), 1)
        if "ep_size" in DistributedConfig.__dataclass_fields__ and "enable_expert_parallel" in mesh:
            mesh["ep_size"] = mesh["tp_size"]
            del mesh["enable_expert_parallel"]
        self.model["distributed_config"] = DistributedConfig(**mesh)


def _in_transformers_terms(given: Mapping[str, Any]) -> dict[str, Any]:
    terms = dict(given)
    if terms.get("device") == "auto":
        terms["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    if (gpu := terms.pop("gpu", None)) is not None:
        if terms.get("device") not in (None, "cuda"):
            raise RequestError("pass either device or gpu, not both")
        terms["device"] = f"cuda:{gpu}"
    for ours, theirs in SYNONYMS.items():
        if (value := terms.pop(ours, None)) is None:
            continue
        if terms.get(theirs) is not None:
            raise RequestError(f"pass either {theirs} or {ours}, not both")
        terms[theirs] = value
    return terms


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def start_ranks(given: Mapping[str, Any]) -> None:
    """Under torchrun, a divided model gets the default group that transformers would make."""
    names = (*FOR_THE_MESH, "tp", "pp", "distributed_config")
    if _world_size() > 1 and any(given.get(name) for name in names):
        from transformers.distributed.utils import _ensure_torch_distributed

        _ensure_torch_distributed()
