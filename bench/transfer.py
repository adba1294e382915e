"""Times tpload.transfer from two ranks that hold FSDP2's shards to two that want tp slices.

Beside it: a bare exchange of the same bytes between the same ranks, torch's `full_tensor()` with a
broadcast, and a DCP save and load. All run over gloo, into tensors that exist.
"""

import argparse
import functools
import importlib
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from bits import expected_fingerprints, fingerprints, require_equal
from checkpoints import placement_of
from models import Model
from ranks import Rank, on_ranks, span, timed
from results import spread
from workloads import WORKLOADS

HOLDERS, WANTERS = [0, 1], [2, 3]
FIRST, REPEATED, BARE = "tpload, first call", "tpload", "bare exchange"
MESSAGE_BYTES = 16 << 20

Times = dict[str, list[list[float]]]


class Side:
    def __init__(self, model: Model, rank: Rank, scratch: Path) -> None:
        self.rank, self.holds, self._scratch = rank.index, rank.index in HOLDERS, scratch
        meshes = [DeviceMesh("cpu", ranks) for ranks in (HOLDERS, WANTERS)]
        self._mesh = meshes[0 if self.holds else 1]
        self._listeners: Any = dist.new_group([HOLDERS[0], *WANTERS])
        self._weights = list(model.weights())
        self.tensors = {
            each.name: distribute_tensor(
                each.values(),
                self._mesh,
                [Shard(0)] if self.holds else placement_of(each),
                src_data_rank=None,
            )
            for each in self._weights
        }
        # A slice by rows comes from one holder, and any other by half from each.
        self._bytes_between = [[0] * len(WANTERS) for _ in HOLDERS]
        for each in self._weights:
            for holder, row in enumerate(self._bytes_between):
                for wanter in range(len(WANTERS)):
                    quarters = {None: 2, 0: 2 * (holder == wanter), 1: 1}[each.split_axis]
                    row[wanter] += each.byte_count() * quarters // 4
        self._flat = torch.ones(self._own_bytes(), dtype=torch.uint8)

    def _sizes(self) -> list[int]:
        if self.holds:
            return self._bytes_between[self.rank]
        return [row[WANTERS.index(self.rank)] for row in self._bytes_between]

    def _own_bytes(self) -> int:
        return sum(self._sizes())

    def with_tpload(self) -> None:
        sides = (self.tensors, None) if self.holds else (None, self.tensors)
        importlib.import_module("tpload").transfer(*sides)

    def bare(self) -> None:
        start: Any = dist.isend if self.holds else dist.irecv
        peers = zip(
            WANTERS if self.holds else HOLDERS, self._flat.split(self._sizes()), strict=True
        )
        works = [start(part, peer) for peer, all_ in peers for part in all_.split(MESSAGE_BYTES)]
        for work in works:
            work.wait()

    def with_broadcast(self) -> None:
        for weight in self._weights:
            own = self.tensors[weight.name]
            whole = own.full_tensor() if self.holds else torch.empty(own.shape, dtype=own.dtype)
            if self.rank != HOLDERS[1]:
                dist.broadcast(whole, HOLDERS[0], self._listeners)
            if not self.holds:
                own.to_local().copy_(whole[weight.index(WANTERS.index(self.rank), len(WANTERS))])

    def with_dcp(self) -> None:
        place = {"checkpoint_id": self._scratch / "dcp", "process_group": self._mesh.get_group()}
        checkpoints: Any = dcp
        if self.holds:
            checkpoints.save(self.tensors, **place)
        dist.all_reduce(torch.zeros(1))
        if not self.holds:
            checkpoints.load(self.tensors, **place)


def measure_on_rank(model: Model, repeats: int, scratch: Path, rank: Rank) -> Times:
    side = Side(model, rank, scratch)
    importlib.import_module("tpload._transfer")  # No clock counts an import.
    contenders: dict[str, Callable[[], None]] = {
        REPEATED: side.with_tpload,
        BARE: side.bare,
        "full_tensor, broadcast": side.with_broadcast,
        "DCP save and load": side.with_dcp,
    }
    local = {name: each.to_local() for name, each in side.tensors.items()}
    times: Times = {}
    for turn, (name, work) in enumerate(
        [(FIRST, side.with_tpload), *[*contenders.items()] * repeats]
    ):
        is_checked = not side.holds and name != BARE and turn <= len(contenders)
        for tensor in local.values() if is_checked else ():
            tensor.zero_()
        times.setdefault(name, []).append(timed(rank, work)[0])
        if is_checked:
            expected = expected_fingerprints(model, torch.bfloat16, len(WANTERS))
            require_equal([fingerprints(local)], [expected[WANTERS.index(rank.index)]])
        if rank.index == 0:
            shutil.rmtree(scratch / "dcp", ignore_errors=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--repeats", type=int, default=5, help="timed runs of each (default: 5)")
    add("--scratch", default="/var/tmp", help="a folder for DCP's files (default: /var/tmp)")
    add("--json", type=Path, help="a file for all figures")
    add("--tiny", action="store_true", help="a tiny model, to try the benchmark itself")
    arguments = parser.parse_args()
    model = (WORKLOADS["warm"].shrunk() if arguments.tiny else WORKLOADS["warm"]).model
    with tempfile.TemporaryDirectory(prefix="tpload-bench-", dir=arguments.scratch) as scratch:
        work = functools.partial(measure_on_rank, model, arguments.repeats, Path(scratch))
        ranks = on_ranks(len(HOLDERS + WANTERS), "cpu", work)
    seconds = {
        name: [span(list(run)) for run in zip(*(each[name] for each in ranks), strict=True)]
        for name in ranks[0]
    }
    print(f"{model.tensor_bytes() / 1e9:.1f} GB from 2 ranks to 2 others")
    for name, series in seconds.items():
        ratio = statistics.median(series) / statistics.median(seconds[REPEATED])
        print(f"  {name:28}{spread(series)}  {ratio:.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(seconds, indent=2))


if __name__ == "__main__":
    main()
