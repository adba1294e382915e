"""A tensor-parallel model that takes each step's weights from train.py, and prints its logits."""

import argparse
import json

import torch
import torch.distributed as dist
from joint_group import joint_group

import tpload

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--trainers", type=int, required=True, help="the ranks of the other job")
parser.add_argument("--address", default="127.0.0.1:29600", help="where its rank 0 listens")
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()

model = tpload.from_pretrained(arguments.model, dtype=torch.float32, tp_plan="auto")
rank, ranks = dist.get_rank(), dist.get_world_size()
group = joint_group(arguments.address, arguments.trainers + rank, arguments.trainers + ranks)

for _ in range(arguments.steps):
    tpload.transfer(None, model, group=group)

    with torch.no_grad():
        logits = model(torch.tensor([[1, 2, 3]], device=model.device)).logits
    if rank == 0:
        print(json.dumps(logits[0, -1].tolist()), flush=True)
dist.destroy_process_group()
