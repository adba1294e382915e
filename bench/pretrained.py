"""Times tpload.from_pretrained against transformers' own, with the files in the page cache.

transformers may return tensors that are only mappings of the files. So it is timed twice: until it
returns, and until those are copied into memory of its own, as all of tpload's are.
"""

import argparse
import functools
import importlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from bits import Fingerprints, fingerprints, require_equal
from checkpoints import write_checkpoint
from page_cache import cache_state
from peers import still_in_files
from priming import primed
from ranks import Rank, on_ranks, span, timed
from results import spread
from workloads import WORKLOADS, Job

TPLOAD, RETURNED, IN_MEMORY = "tpload", "transformers, returned", "transformers, in memory"
WARM = [name for name, each in WORKLOADS.items() if each.form == "safetensors" and not each.cold]


class Timing(NamedTuple):
    times: dict[str, list[float]]
    held: Fingerprints


def local_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: each.to_local() if isinstance(each, DTensor) else each
        for name, each in model.state_dict().items()
    }


def load_on_rank(job: Job, library: str, by_experts: bool, check: bool, rank: Rank) -> Timing:
    import transformers
    from transformers.distributed.configuration_utils import DistributedConfig

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # No clock counts an import.
    auto: Any = transformers.AutoModelForCausalLM
    auto._model_mapping[transformers.CONFIG_MAPPING[str(job.workload.model.config()["model_type"])]]
    importlib.import_module("tpload._pretrained")
    loader = importlib.import_module("tpload") if library == TPLOAD else auto
    keywords: dict[str, Any] = {"dtype": job.workload.dtype}
    if rank.count > 1:
        keywords["distributed_config"] = DistributedConfig(
            tp_size=rank.count, tp_plan="auto", enable_expert_parallel=by_experts
        )
    else:
        keywords["device_map"] = rank.device

    def load() -> tuple[float, dict[str, torch.Tensor]]:
        model = loader.from_pretrained(job.checkpoint, **keywords)
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
        returned_at = time.monotonic()
        if library == TPLOAD:
            return returned_at, local_tensors(model)
        tensors = local_tensors(model)
        mapped = still_in_files(tensors, job.checkpoint)
        return returned_at, tensors | {name: tensors[name].clone() for name in mapped}

    (start, end), (returned_at, tensors) = timed(rank, load)
    times = {library: [start, returned_at]}
    if library != TPLOAD:
        times[IN_MEMORY] = [start, end]
    return Timing(times, fingerprints(tensors) if check else {})


def measure(job: Job, by_experts: bool, repeats: int) -> dict[str, list[float]]:
    """Each run is in new processes. The first runs must give the same bits."""
    seconds: dict[str, list[float]] = {TPLOAD: [], RETURNED: [], IN_MEMORY: []}
    held = {}
    with cache_state(job.checkpoint, cold=False) as restore_cache:
        for repeat in range(repeats):
            for library in (RETURNED, TPLOAD) if repeat % 2 else (TPLOAD, RETURNED):
                restore_cache()
                work = functools.partial(load_on_rank, job, library, by_experts, repeat == 0)
                with primed(job.checkpoint, min(2 * job.workload.model.tensor_bytes(), 6 << 30)):
                    ranks = on_ranks(job.ranks, job.device, work)
                held[library] = [each.held for each in ranks]
                for name in ranks[0].times:
                    seconds[name].append(span([each.times[name] for each in ranks]))
            require_equal(held[TPLOAD], held[RETURNED])
    return seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WARM, default=["warm", "experts"])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=int, choices=[1, 2, 4, 8], default=2, help="the tp size (default: 2)")
    add("--expert-parallel", action="store_true", help="deal out experts, whatever the tp plan")
    add("--repeats", type=int, default=3, help="timed runs of each (default: 3)")
    add("--scratch", default="/var/tmp", help="a folder for the checkpoints (default: /var/tmp)")
    add("--json", type=Path, help="a file for all figures")
    add("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    arguments = parser.parse_args()
    gpus = torch.cuda.device_count()
    if arguments.device == "cuda" and arguments.ranks > gpus:
        parser.error(f"each rank needs a GPU, and torch sees {gpus}")
    if arguments.device == "cpu" and arguments.ranks > 1 and gpus > 0:
        parser.error("transformers would divide the model over GPUs; set CUDA_VISIBLE_DEVICES=")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    figures = {}
    for key in arguments.workloads:
        workload = WORKLOADS[key].shrunk() if arguments.tiny else WORKLOADS[key]
        with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
            folder = Path(scratch, "checkpoint")
            write_checkpoint(folder, workload.model, workload.form, workload.files)
            job = Job(workload, folder, arguments.ranks, arguments.device)
            by_experts = arguments.expert_parallel and workload.model.experts > 0
            figures[key] = seconds = measure(job, by_experts, arguments.repeats)
        print(f"{job.title()}, {workload.model.tensor_bytes() / 1e9:.1f} GB at tp {job.ranks}")
        for name, series in seconds.items():
            ratio = statistics.median(series) / statistics.median(seconds[TPLOAD])
            print(f"  {name:28}{spread(series)}  {ratio:.1f}x", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
