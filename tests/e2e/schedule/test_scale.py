"""What one rank spends before its first read must grow no faster than the world.

Bytes allocated stand for its work. bench/planning.py has the times, for larger worlds.
"""

import json
import shutil

import pytest
import torch

from support.checkpoints import write_hf, write_safetensors
from support.command import BUILD
from support.models import Llama
from support.programs import output_of

GROWTH = 4
SLACK = 1.1


def one_rank(*arguments):
    return json.loads(output_of(BUILD / "one_rank", *arguments))


def assert_linear(cost_at, world):
    small, large = cost_at(world), cost_at(GROWTH * world)
    small.pop("rank 0 with its waiting", None)  # It depends on how busy the machine is.
    for part, before in small.items():
        for measure in ["allocated", "peak"]:
            assert 0 < large[part][measure] <= GROWTH * SLACK * before[measure], (small, large)


@pytest.mark.parametrize("storage", ["a shared file for each rank", "a copy on each node"])
def test_setting_up_a_job(tmp_path, storage):
    shared = "shared" in storage

    def cost_at(ranks):
        tensors = {f"{number}.weight": torch.zeros(1) for number in range(ranks if shared else 4)}
        first = write_safetensors(tmp_path / str(ranks) / "0", tensors, files=len(tensors))
        for node in range(1, ranks):
            if shared:
                first.with_name(str(node)).symlink_to(first)
            else:
                shutil.copytree(first, first.with_name(str(node)))
        return one_rank("set-up", first.parent, ranks, 1)

    assert_linear(cost_at, 24)


@pytest.mark.parametrize("grown", ["tp", "pp", "dp"])
def test_placing_and_planning(folder, grown):
    deep = Llama(heads=2, kv_heads=2, layers=128)
    write_hf(folder, deep if grown == "pp" else Llama(heads=128, kv_heads=8, ffn_multiple=128))

    def cost_at(size):
        mesh = {"tp": 2, "pp": 2, "dp": 2} | {grown: size}
        return one_rank("plan", folder, *mesh.values())

    assert_linear(cost_at, 32)


def test_planning_does_not_grow_with_the_replicas(folder):
    write_hf(folder, Llama(heads=2, kv_heads=2, layers=512))
    few, many = (one_rank("plan", folder, 2, 2, dp)["place and plan"] for dp in (8, 1024))
    assert many["peak"] <= SLACK * few["peak"]


def test_dealing_whole_experts(folder):
    experts, hidden = 256, 256
    config = Llama(heads=hidden, kv_heads=1, head_dim=1, layers=1).hf_config()
    config |= {"model_type": "mixtral", "num_local_experts": experts, "intermediate_size": 2}
    name = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"
    tensors = {name.format(number): torch.zeros(2, hidden) for number in range(experts)}
    write_safetensors(folder, tensors, config)
    assert_linear(lambda tp: one_rank("plan", folder, tp, 1, 1, "expert-parallel"), 64)
