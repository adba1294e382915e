"""Greedy generation with a tensor-parallel transformers model of the Llama family.

torchrun --nproc-per-node 2 examples/generate.py CHECKPOINT 1 2 3 [--count 8] [--logits FILE]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import tpload


def build_model(checkpoint: str, device: str) -> torch.nn.Module:
    """The model has no memory until tpload gives it some, and then only this rank's part."""
    config = AutoConfig.from_pretrained(checkpoint)
    if config.num_key_value_heads % dist.get_world_size() != 0:
        raise SystemExit(f"the ranks must divide the {config.num_key_value_heads} KV heads")
    with torch.device("meta"):
        model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    by_columns = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for name, module in list(model.named_modules()):
        if name.endswith(tuple(by_columns)):
            parallelize_module(module, mesh, ColwiseParallel(), src_data_rank=None)
        elif name.endswith(("o_proj", "down_proj")):
            parallelize_module(module, mesh, RowwiseParallel(), src_data_rank=None)
    tpload.load_into(model, checkpoint)
    return model.eval()


@torch.no_grad()
def generate(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> torch.Tensor:
    """The logits from which each new token was chosen."""
    steps = []
    for _ in range(count):
        steps.append(model(prompt[None], use_cache=False).logits[0, -1])
        prompt = torch.cat([prompt, steps[-1].argmax()[None]])
    return torch.stack(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("tokens", type=int, nargs="+", help="the prompt's token ids")
    parser.add_argument("--count", type=int, default=8, help="how many tokens to add")
    parser.add_argument("--logits", type=Path, help="write each step's logits here, as raw fp32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    model = build_model(arguments.checkpoint, arguments.device)
    prompt = torch.tensor(arguments.tokens, device=arguments.device)
    logits = generate(model, prompt, arguments.count)
    if dist.get_rank() == 0:
        print(*logits.argmax(-1).tolist())
        if arguments.logits:
            arguments.logits.write_bytes(logits.cpu().numpy().tobytes())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
