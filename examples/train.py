"""Trains with FSDP2, and after each step updates the model of serve.py, which is another job.

torchrun --nproc-per-node 2 --master-port 29501 examples/train.py MODEL --servers 3 &
torchrun --nproc-per-node 3 --master-port 29502 examples/serve.py MODEL --trainers 2
"""

import argparse
import json

import torch
import torch.distributed as dist
from joint_group import joint_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpload

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--servers", type=int, required=True, help="the ranks of the other job")
parser.add_argument("--address", default="127.0.0.1:29600", help="where this job's rank 0 listens")
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device, (ranks,))
group = joint_group(arguments.address, rank, ranks + arguments.servers)

model = tpload.from_pretrained(arguments.model, dtype=torch.float32).train()
for block in [*model.model.layers, model]:
    fully_shard(block, mesh=mesh)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(rank)
for _ in range(arguments.steps):
    batch = torch.randint(model.config.vocab_size, (2, 16), device=device)
    model(batch, labels=batch).loss.backward()
    optimiser.step()
    optimiser.zero_grad()

    tpload.transfer(model, None, group=group)

    with torch.no_grad():
        logits = model(torch.tensor([[1, 2, 3]], device=device)).logits
    model.reshard()
    if rank == 0:
        print(json.dumps(logits[0, -1].tolist()), flush=True)
dist.destroy_process_group()
