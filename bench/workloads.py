"""The loads that are timed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from checkpoints import Format
from models import LLAMA_1B, Model


@dataclass(frozen=True)
class Workload:
    title: str
    model: Model
    form: Format = "safetensors"
    files: int = 4
    cold: bool = False
    dtype: torch.dtype = torch.bfloat16
    exchange: Literal["auto", "always"] = "auto"
    with_peers: bool = True

    def shrunk(self) -> "Workload":
        """Only good for trying the benchmark itself."""
        experts = min(self.model.experts, 8)
        return replace(self, model=Model(64, 2, 8, 8, 128, 64, experts))


@dataclass(frozen=True)
class Job:
    workload: Workload
    checkpoint: Path
    ranks: int
    device: str

    def title(self) -> str:
        return self.workload.title.format(ranks=self.ranks)

    def files(self) -> list[Path]:
        suffixes = {".safetensors", ".pth", ".distcp"}
        return sorted(path for path in self.checkpoint.iterdir() if path.suffix in suffixes)


EXPERTS = Model(hidden=512, layers=33, heads=8, kv_heads=8, ffn=64, vocabulary=8192, experts=512)
FEW_LARGE_EXPERTS = replace(EXPERTS, ffn=8192, experts=4)
LLAMA_8B = Model(hidden=4096, layers=32, heads=32, kv_heads=8, ffn=14336, vocabulary=128256)
TENTH_OF_THE_BYTES = Model(hidden=640, layers=16, heads=32, kv_heads=8, ffn=2624, vocabulary=41000)

# A GPU takes in 3 GB faster than it starts.
FOR_A_GPU = {
    "warm-8b": Workload("Warm, 16 GB", LLAMA_8B),
    "cast-8b": Workload("Warm, 16 GB, bf16 to fp16", LLAMA_8B, dtype=torch.float16),
    "cold-8b": Workload("Cold, 16 GB", LLAMA_8B, cold=True),
}
FOR_THE_HOST = {
    "warm": Workload("Warm", LLAMA_1B),
    "cast": Workload("Warm, bf16 to fp16", LLAMA_1B, dtype=torch.float16),
    "exchange": Workload("Warm, exchange forced", LLAMA_1B, exchange="always", with_peers=False),
    "cold": Workload("Cold", LLAMA_1B, cold=True),
    "merge": Workload("Merge 4 to {ranks}", LLAMA_1B, "pth", files=4),
    "redistribute": Workload("Redistribute 3 to {ranks}", LLAMA_1B, "dcp", files=3),
    "experts": Workload("50,000 small tensors", EXPERTS),
    "large-experts": Workload("The same in large tensors", FEW_LARGE_EXPERTS, with_peers=False),
    "tenth-tensors": Workload("A tenth of them", replace(EXPERTS, experts=49), with_peers=False),
    "tenth-bytes": Workload("Warm, a tenth of the bytes", TENTH_OF_THE_BYTES, with_peers=False),
}
WORKLOADS = FOR_A_GPU | FOR_THE_HOST
USUAL = {"cpu": [*FOR_THE_HOST], "cuda": [*FOR_A_GPU, "experts"]}
