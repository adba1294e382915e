"""Times vLLM's weight loading at tp 2 on the host: by tpload, and by each of vLLM's own loaders.

Run it with a Python that has vLLM and tpload. The clock runs around the loader's `load_weights`, on
a model that vLLM has just built, until the slower rank is done.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",  # Ranks are forks, which OpenMP's threads do not survive.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from bits import Fingerprints, fingerprints
from checkpoints import write_checkpoint
from page_cache import cache_state
from priming import primed
from results import spread, verdict
from tpload._engines.rounds import Rounds
from workloads import WORKLOADS, Workload

RANKS = 2
DEFAULT, TPLOAD, FIRST_START = "default", "tpload", "tpload, first start"
ADDED = "what tpload spends outside its one load"
SHARDED = "sharded_state, converted"
CONTENDERS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    FIRST_START: {"load_format": "tpload"},
    TPLOAD: {"load_format": "tpload"},
    "default, threads": {"model_loader_extra_config": {"enable_multithread_load": True}},
    "default, eager": {"safetensors_load_strategy": "eager"},
    "default, prefetch": {"safetensors_load_strategy": "prefetch"},
    "runai_streamer": {"load_format": "runai_streamer"},
    "fastsafetensors": {"load_format": "fastsafetensors"},
    "instanttensor": {"load_format": "instanttensor"},
    SHARDED: {"load_format": "sharded_state"},
}
ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}


class LoaderError(Exception):
    pass


class Run(NamedTuple):
    began_at: float
    ended_at: float
    moving: float
    """Seconds in tpload's core, once the loader has said where the bytes go."""
    held: Fingerprints


@dataclasses.dataclass
class Bench:
    """One model's files."""

    workload: Workload
    folder: Path

    def __post_init__(self) -> None:
        self.checkpoint, self.sharded = self.folder / "checkpoint", self.folder / "sharded"
        self.folder.mkdir()
        model = self.workload.model
        write_checkpoint(self.checkpoint, model, "safetensors", self.workload.files)
        config = model.config()
        config["architectures"] = [ARCHITECTURES[str(config["model_type"])]]
        (self.checkpoint / "config.json").write_text(json.dumps(config))
        self.config = EngineArgs(
            model=str(self.checkpoint),
            tensor_parallel_size=RANKS,
            distributed_executor_backend="mp",
            enforce_eager=True,
            max_model_len=64,
            skip_tokenizer_init=True,
            use_tqdm_on_load=False,
        ).create_engine_config()
        get_model_architecture(self.config.model_config)  # No clock counts an import.
        self.sharded.mkdir()
        self.expected = [each.held for each in self.run(DEFAULT, self.convert, check=True)]
        os.sync()

    def convert(self, model: torch.nn.Module) -> None:
        ShardedStateLoader.save_model(model, str(self.sharded))

    def files_of(self, contender: str) -> Path:
        return self.sharded if contender == SHARDED else self.checkpoint

    def run(
        self, contender: str, then: Callable[[Any], None] | None, check: bool, cold: bool = False
    ) -> list[Run]:
        if contender == FIRST_START:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        # A cold load may also fill the page cache.
        size = int((2 if cold else 1.25) * self.workload.model.tensor_bytes())
        with primed(self.files_of(contender), size):
            return on_forks(functools.partial(self._load, contender, then, check))

    def _load(
        self, contender: str, then: Callable[[Any], None] | None, check: bool, rank: int, store: str
    ) -> Run:
        os.environ["XDG_CACHE_HOME"] = str(self.folder / "cache")
        config, model_config = self.config, self.config.model_config
        model_config.model_weights = str(self.sharded) if contender == SHARDED else ""
        with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
            distributed.init_distributed_environment(RANKS, rank, store, rank, backend="gloo")
            distributed.ensure_model_parallel_initialized(RANKS, 1)
            loader = get_model_loader(
                dataclasses.replace(config.load_config, **CONTENDERS[contender])
            )
            model = loader.create_model(config, model_config)
            moving = _time_the_core()
            torch.distributed.barrier()
            began_at = time.monotonic()
            loader.load_weights(model, model_config)
            ended_at = time.monotonic()
            torch.distributed.barrier()
            if then:
                then(model)
            parameters = {name: each.data for name, each in model.named_parameters()}
            return Run(began_at, ended_at, sum(moving), fingerprints(parameters) if check else {})


def _time_the_core() -> list[float]:
    fill, seconds = Rounds.fill, []

    def timed(*arguments: Any) -> None:
        began_at = time.monotonic()
        fill(*arguments)
        seconds.append(time.monotonic() - began_at)

    Rounds.fill = timed  # type: ignore[assignment, method-assign]
    return seconds


def on_forks(work: Callable[[int, str], Run]) -> list[Run]:
    def run_rank(rank: int, store: str, pipe: multiprocessing.connection.Connection) -> None:
        try:
            answer: Run | str = work(rank, store)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}".splitlines()[0]
        distributed.destroy_model_parallel()  # It holds shared memory.
        pipe.send(answer)

    fork, runs = multiprocessing.get_context("fork"), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as ending:
        pipes = {}
        for rank in range(RANKS):
            reader, writer = fork.Pipe(duplex=False)
            process = fork.Process(target=run_rank, args=(rank, f"file://{scratch}/store", writer))
            process.start()
            ending.callback(process.join)
            ending.callback(process.kill)
            writer.close()
            pipes[reader] = rank
        while pipes:
            for ready in multiprocessing.connection.wait(list(pipes)):
                assert isinstance(ready, multiprocessing.connection.Connection)
                try:
                    answer = ready.recv()
                except EOFError:
                    answer = "a rank crashed"
                if isinstance(answer, str):
                    raise LoaderError(answer)
                runs[pipes.pop(ready)] = answer
    return [runs[rank] for rank in range(RANKS)]


def admit(bench: Bench, contenders: list[str]) -> dict[str, str]:
    """Runs each once, untimed, and checks its bits. Gives the reasons of those that are out."""
    reasons = {}
    for name in contenders:
        try:
            if [each.held for each in bench.run(name, None, check=True)] != bench.expected:
                raise LoaderError("its parameters differ from the default loader's")
        except LoaderError as error:
            if name in (TPLOAD, FIRST_START):
                raise SystemExit(f"{name}: {error}") from None
            reasons[name] = str(error)
    return reasons


def measure(
    bench: Bench, contenders: list[str], cold: bool, repeats: int, patience: float
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    added = []
    with contextlib.ExitStack() as states:
        restore = {
            files: states.enter_context(cache_state(files, cold))
            for files in set(map(bench.files_of, contenders))
        }
        for _ in range(repeats):
            for name, series in seconds.items():
                if name == TPLOAD or sum(series) < patience:
                    restore[bench.files_of(name)]()
                    runs = bench.run(name, None, check=False, cold=cold)
                    series.append(max(e.ended_at for e in runs) - min(e.began_at for e in runs))
                    if name == TPLOAD:  # The slower rank waits least for the other.
                        added.append(series[-1] - min(each.moving for each in runs))
    return seconds | {ADDED: added}


def print_table(title: str, seconds: dict[str, list[float]], reasons: dict[str, str]) -> None:
    medians = {name: statistics.median(series) for name, series in seconds.items()}
    del medians[ADDED]
    print(f"\n{title}")
    for name in sorted(medians, key=medians.__getitem__):
        ratio = medians[name] / medians[TPLOAD]
        print(f"  {name:26}{spread(seconds[name]):24}{len(seconds[name]):2} runs {ratio:5.1f}x")
    for name, reason in reasons.items():
        print(f"  {name:26}not run: {reason}")
    print(f"  {ADDED}: {spread(seconds[ADDED])}")
    if peers := medians.keys() - {TPLOAD, FIRST_START, SHARDED}:
        ratio = min(map(medians.__getitem__, peers)) / medians[TPLOAD]
        print(f"  {ratio:.1f} times as fast as the best on these files: {verdict(ratio >= 2)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=["warm", "experts"], default=["warm", "experts"])
    add("--without", nargs="+", choices=sorted(CONTENDERS.keys() - {TPLOAD}), default=[])
    add("--repeats", type=int, default=3, help="timed runs of each (default: 3)")
    add("--patience", type=float, default=12, help="no more runs after so many seconds of them")
    add("--scratch", default="/var/tmp", help="a folder for the checkpoints (default: /var/tmp)")
    add("--json", type=Path, help="a file for all figures")
    add("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.patience <= 0:
        parser.error("--repeats and --patience must be positive")
    return arguments


def do_without_kernels() -> None:
    """No model runs, and vLLM's wheel for GPUs has no kernels for experts on a CPU."""
    cpu_moe.CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)
    registry._run_in_subprocess = lambda work: work()


def main() -> None:
    arguments = parse_arguments()
    do_without_kernels()
    figures = {}
    for key in arguments.workloads:
        workload = WORKLOADS[key]
        if arguments.tiny:  # With heads as wide as vLLM's attention needs.
            tiny = dataclasses.replace(workload.shrunk().model, heads=2, kv_heads=2)
            workload = dataclasses.replace(workload, model=tiny)
        # Only a mixture of experts has anything to cache.
        out = {*arguments.without, *([] if workload.model.experts else [FIRST_START])}
        with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
            bench = Bench(workload, Path(scratch, key))
            reasons = admit(bench, [name for name in CONTENDERS if name not in {DEFAULT, *out}])
            contenders = [name for name in CONTENDERS if name not in {*out, *reasons}]
            for cold in (False, True):
                title = f"{'Experts' if workload.model.experts else 'Llama'}, "
                title += "cold" if cold else "warm"
                seconds = measure(bench, contenders, cold, arguments.repeats, arguments.patience)
                print_table(title, seconds, reasons)
                figures[title] = seconds
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
