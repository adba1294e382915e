"""Each guard's input gets the same answer from the command, from C++ and from Python."""

import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support.adapters import factors, write_adapter
from support.checkpoints import write_safetensors
from support.command import BUILD, ERROR, run
from support.models import random_tensors
from support.programs import mpirun, output_of
from support.resharding import data_ranges, flip_bit, reshard

SHAPES = {"embedding.weight": (32, 8), "norm.weight": (8,)}
TENSORS = random_tensors(SHAPES, torch.float32)
RANKS = 2


@dataclass
class Guard:
    status: int
    words: str
    checkpoint: str = "good"
    options: dict = field(default_factory=dict)
    on_last_rank: dict = field(default_factory=dict)
    calls: tuple = ("load", "load_into")


GUARDS = {
    "nothing wrong": Guard(0, "", "saved", {"verify": "true"}, calls=("load_into", "save")),
    "a cast of a whole source": Guard(0, "", "saved", {"dtype": "bf16"}, calls=("save",)),
    "a trace on the weights": Guard(2, "own file", options={"trace": "@/good/model.safetensors"}),
    "a trace on the manifest": Guard(2, "own file", "saved", {"trace": "@/saved/tpload.json"}),
    "a trace in no folder": Guard(2, "cannot write there", options={"trace": "@/absent/trace"}),
    "too little staging": Guard(2, "at least 1MiB", options={"staging": "1KiB"}),
    "a dtype that is no cast": Guard(2, "can be cast to", options={"dtype": "int8"}),
    "a misspelt module": Guard(2, "did you mean 'norm'", options={"keep-fp32": "nrom"}),
    "other options": Guard(2, "options differ", on_last_rank={"dtype": "fp64"}),
    "another checkpoint": Guard(
        1, "different checkpoints", "shards", on_last_rank={"checkpoint": "good"}
    ),
    "no checkpoint": Guard(1, "absent: is missing", "absent"),
    "a short file": Guard(1, "model.safetensors", "short"),
    "no room": Guard(2, "does not fit", options={"max-memory": "0=1KiB"}, calls=("load",)),
    "an overflow": Guard(1, "too large for float16", "large", {"dtype": "fp16"}),
    "damage, verified": Guard(1, "its recorded digest", "damaged", {"verify": "true"}),
    "damage, saved": Guard(1, "its recorded digest", "damaged", calls=("save",)),
    "damage under an overlay": Guard(
        1, "its recorded digest", "damaged", {"overlay": "@/overlay"}, calls=("save",)
    ),
    "damage in an overlay": Guard(
        1, "its recorded digest", "good", {"overlay": "@/damaged"}, calls=("save",)
    ),
    "an adapter that cannot be merged": Guard(2, "DoRA", options={"adapter": "@/dora"}),
    "damage, cast and saved": Guard(
        1, "its recorded digest", "damaged", {"dtype": "bf16"}, calls=("save",)
    ),
}
CASES = [(name, call) for name, guard in GUARDS.items() for call in guard.calls]


@pytest.fixture
def root(tmp_path):
    write_safetensors(tmp_path / "good", TENSORS)
    write_safetensors(tmp_path / "large", TENSORS | {"norm.weight": torch.full((8,), 7e4)})
    write_safetensors(tmp_path / "overlay", {"embedding.weight": torch.ones(32, 8)})
    write_adapter(tmp_path / "dora", factors("embedding", (32, 8)), use_dora=True)
    short = write_safetensors(tmp_path / "short", TENSORS) / "model.safetensors"
    short.write_bytes(short.read_bytes()[:-1])
    (tmp_path / "shards").mkdir()
    files = {name: f"model-0000{i + 1}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for name, file in files.items():
        save_file({name: TENSORS[name] + 1}, tmp_path / "shards" / file)
    (tmp_path / "shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copytree(reshard(tmp_path / "good", tmp_path / "saved"), tmp_path / "damaged")
    (file,) = (tmp_path / "damaged").glob("*.safetensors")
    flip_bit(file, data_ranges(file)["norm.weight"][0])
    return tmp_path


def request_of(root, name, call, rank):
    guard = GUARDS[name]
    given = {"checkpoint": guard.checkpoint, "dp": str(RANKS), "device": "cpu"} | guard.options
    given |= guard.on_last_rank if rank == RANKS - 1 else {}
    return {
        "call": call,
        "checkpoint": str(root / given.pop("checkpoint")),
        "options": {option: value.replace("@", str(root)) for option, value in given.items()},
        "shapes": SHAPES,
        "out": str(root / "out" / name),
    }


def through_the_command(root):
    def outcome(name, call):
        def arguments(rank):
            request = request_of(root, name, call, rank)
            options = [f"--{key}={value}" for key, value in request["options"].items()]
            return [
                request["checkpoint"],
                *options,
                *(["--save", request["out"]] * (call == "save")),
            ]

        ended = run("load", ranks=RANKS, rank_arguments=arguments)
        return ended.status, ended.stderr.partition(ERROR)[2]

    return {case: outcome(*case) for case in CASES if case[1] != "load_into"}


def through_a_library(root, *program):
    for rank in range(RANKS):
        requests = [json.dumps(request_of(root, *case, rank)) for case in CASES]
        (root / f"calls.{rank}.in").write_text("\n".join(requests))
    output_of(*mpirun(RANKS), *program, root / "calls", cwd=Path(__file__).parents[1])
    first, *others = [path.read_text() for path in root.glob("calls.*.out")]
    assert others == [first] * (RANKS - 1)
    return dict(zip(CASES, map(json.loads, first.splitlines()), strict=True))


DOORS = {
    "command": through_the_command,
    "C++": lambda root: through_a_library(root, BUILD / "door"),
    "Python": lambda root: through_a_library(root, sys.executable, "-m", "support.python_door"),
}


@pytest.mark.parametrize("door", DOORS)
def test_every_guard_stands_behind_the_door(root, door):
    before = {path: path.read_bytes() for path in root.glob("*/*")}
    (root / "out").mkdir()
    wrong = [
        f"{name}, in {call}: status {status}: {message}"
        for (name, call), (status, message) in DOORS[door](root).items()
        if status != GUARDS[name].status or GUARDS[name].words not in message
    ]
    assert not wrong, "\n".join(wrong)
    assert {path: path.read_bytes() for path in before} == before
    saved = {path.parent.name for path in root.glob("out/**/*.safetensors")}
    assert saved == {"nothing wrong", "a cast of a whole source"}
