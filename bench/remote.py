"""Times a load from S3 over a slow link, against Run:ai Model Streamer and a download.

The server is SeaweedFS on this machine. Each contender ends with every rank's slices in memory.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bits import Fingerprints, expected_fingerprints, fingerprints, require_equal
from checkpoints import write_checkpoint
from ranks import Rank, on_ranks, span, timed
from results import spread
from slow_link import SlowLink
from workloads import WORKLOADS, Job

Tensors = dict[str, torch.Tensor]
ADDRESS = "s3://models/bench"


def with_tpload(job: Job, rank: Rank, address: str = ADDRESS) -> Tensors:
    return dict(importlib.import_module("tpload").load(address, device="cpu", tp=rank.count))


def after_download(job: Job, rank: Rank) -> Tensors:
    copy = job.checkpoint.with_name("download")
    if rank.index == 0:
        port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        s3_support().S3Server(port).s5cmd("cp", f"{ADDRESS}/*", f"{copy}/")
    dist.barrier()
    return with_tpload(job, rank, str(copy))


def with_runai(job: Job, rank: Rank, together: bool) -> Tensors:
    import runai_model_streamer

    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    os.environ["RUNAI_STREAMER_DIST"] = "1" if together else "0"
    weights = {weight.name: weight for weight in job.workload.model.weights()}
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        paths = [f"{ADDRESS}/{path.name}" for path in job.files()]
        streamer.stream_files(paths, device="cpu", is_distributed=together)
        return {
            name: whole[weights[name].index(rank.index, rank.count)].clone()
            for name, whole in streamer.get_tensors()
        }


Contender = Callable[[Job, Rank], Tensors]
CONTENDERS: dict[str, Contender] = {"tpload": with_tpload, "s5cmd cp, then tpload": after_download}
RUNAI: dict[str, Contender] = {
    "Run:ai streamer": functools.partial(with_runai, together=False),
    "Run:ai, ranks together": functools.partial(with_runai, together=True),
}


def s3_support() -> Any:
    """The tests' way to start a server."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "e2e" / "support"))
    return importlib.import_module("s3_server")


def load_on_rank(load: Contender, job: Job, rank: Rank) -> tuple[list[float], Fingerprints]:
    # No clock counts an import.
    importlib.import_module("runai_model_streamer" if hasattr(load, "func") else "tpload")
    times, tensors = timed(rank, lambda: load(job, rank))
    return list(times), fingerprints(tensors)


def measure(job: Job, link: SlowLink, repeats: int) -> dict[str, dict[str, list[float]]]:
    contenders = dict(CONTENDERS)
    if importlib.util.find_spec("runai_model_streamer_s3"):
        contenders |= RUNAI
    else:
        print("skipped: Run:ai's streamer, as runai-model-streamer-s3 is not installed")
    expected = expected_fingerprints(job.workload.model, job.workload.dtype, job.ranks)
    figures: dict[str, dict[str, list[float]]] = {
        name: {"seconds": [], "bytes": []} for name in contenders
    }
    for _ in range(repeats):
        for name, load in contenders.items():
            before = link.bytes_carried
            ranks = on_ranks(job.ranks, "cpu", functools.partial(load_on_rank, load, job), 900)
            require_equal([held for _, held in ranks], expected)
            figures[name]["seconds"].append(span([times for times, _ in ranks]))
            figures[name]["bytes"].append(link.bytes_carried - before)
            shutil.rmtree(job.checkpoint.with_name("download"), ignore_errors=True)
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rate", type=float, default=125, help="the link's, in MB/s (default: 125)")
    add("--latency", type=float, default=50, help="a round trip, in ms (default: 50)")
    add("--ranks", type=int, choices=[1, 2, 4, 8], default=2, help="the tp size (default: 2)")
    add("--repeats", type=int, default=3, help="timed runs of each (default: 3)")
    add("--scratch", default="/var/tmp", help="a folder for the checkpoint (default: /var/tmp)")
    add("--json", type=Path, help="a file for all figures")
    add("--tiny", action="store_true", help="a tiny model, to try the benchmark itself")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    workload = WORKLOADS["warm"].shrunk() if arguments.tiny else WORKLOADS["warm"]
    with (
        tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch,
        s3_support().s3_server(Path(scratch)) as server,
    ):
        folder = write_checkpoint(Path(scratch, "model"), workload.model, "safetensors", 4)
        server.upload(folder, ADDRESS.rpartition("/")[2])
        os.sync()
        link = SlowLink(server.port, arguments.latency / 1e3, arguments.rate * 1e6)
        os.environ.update(server.variables(link.port))
        figures = measure(Job(workload, folder, arguments.ranks, "cpu"), link, arguments.repeats)
    needed = workload.model.tensor_bytes()
    print(f"{needed / 1e9:.1f} GB at tp {arguments.ranks}, {arguments.rate:g} MB/s, ", end="")
    print(f"{arguments.latency:g} ms: seconds, share of the link's rate, bytes over those needed")
    for name, each in figures.items():
        share = needed / statistics.median(each["seconds"]) / (arguments.rate * 1e6)
        excess = statistics.median(each["bytes"]) / needed
        print(f"  {name:26}{spread(each['seconds'])}  {share:.1%}  {excess:.4f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
