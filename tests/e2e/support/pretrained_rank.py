"""One of two ranks that have no group yet, as under torchrun. It fails unless the models agree."""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import tpload
from support.same_model import assert_same_tensors
from support.tiny_families import logits_of

if __name__ == "__main__":
    model = tpload.from_pretrained(sys.argv[1], tp_plan="auto", exchange="always", verify=True)
    halves = DistributedConfig(tp_size=2)
    expected = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=halves)
    assert model.tpload_report["transport"] == ("nccl" if torch.cuda.is_available() else "gloo")
    assert_same_tensors(model, expected)
    torch.testing.assert_close(logits_of(model), logits_of(expected))
    dist.destroy_process_group()
