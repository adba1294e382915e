"""Checks which elements our ranks hold against transformers: its shards, and its forward pass."""

import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from support.gloo import on_gloo_ranks
from support.resharding import read_hf
from support.shards import holdings


def _save_shards(model_class, folder, results):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2", HF_DEACTIVATE_ASYNC_LOAD="1")
    warnings.simplefilter("ignore")
    halves = DistributedConfig(tp_size=2)
    model = model_class.from_pretrained(folder, dtype=torch.float32, distributed_config=halves)
    held = [t.to_local() if isinstance(t, DTensor) else t for t in model.state_dict().values()]
    values = torch.cat([each.flatten() for each in held if each.dtype == torch.float32])
    torch.save(values, results / f"{dist.get_rank()}.pt")


def transformers_holdings(model_class, folder):
    """Of a tagged folder, on two real ranks."""
    with tempfile.TemporaryDirectory() as results:
        on_gloo_ranks(2, _save_shards, model_class, folder, Path(results))
        return holdings(folder, [torch.load(f"{results}/{rank}.pt") for rank in range(2)])


def split_names(held):
    return {name for name, mask in held[0].items() if 0 < mask.sum() < mask.numel()}


def vocabulary_names(held, size):
    """Those that have a row for each token, which must be dealt in halves."""
    names = {name for name in split_names(held) if len(held[0][name]) == size}
    names = {name for name in names if not re.search(r"\.\d+\.", name)}
    for name in names:
        for rank, own in enumerate(held):
            is_own = torch.arange(size) // -(-size // 2) == rank
            assert torch.equal(own[name].reshape(size, -1).all(1), is_own), name
    return names


def assert_ranks_add_up(model_class, folder, held, names, run):
    """A rank is the model with zeros in the place of what others hold of these tensors.

    After each layer that narrows, the ranks' outputs must add up to the whole model's. What a rank
    that holds nothing would give, such as a bias, counts once.
    """
    tensors = read_hf(folder)

    def model_with(masks):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(folder / "config.json", scratch)
            masked = {n: t * masks[n] if n in masks else t for n, t in tensors.items()}
            save_file(masked, f"{scratch}/model.safetensors", {"format": "pt"})
            return model_class.from_pretrained(scratch, dtype=torch.float32)

    ranks = [model_with({name: own[name] for name in names}) for own in held]
    narrowing = [name for name, module in ranks[0].named_modules() if _lacks_inputs(module)]
    whole = _outputs(model_with({}), narrowing, run)
    assert whole, "no layer that narrows is split"
    idle = _outputs(model_with(dict.fromkeys(names, 0)), narrowing, run, whole)
    parts = [_outputs(model, narrowing, run, whole) for model in ranks]
    for call, expected in whole.items():
        summed = sum(part[call] for part in parts) - idle[call]
        tolerance = 1e-3 * (expected - idle[call]).abs().max().item()
        torch.testing.assert_close(
            summed, expected, rtol=1e-5, atol=tolerance, msg=f"the ranks do not add up at {call}"
        )
    return {name for name, _ in whole}


def _lacks_inputs(module):
    if isinstance(module, torch.nn.Linear):
        return bool((module.weight == 0).all(0).any())
    stack = module._parameters.get("down_proj")
    return stack is not None and (stack == 0).sum() > stack.numel() / 4


def _outputs(model, names, run, all_reduced=None):
    """By module and call. With `all_reduced`, the pass goes on from those and not from its own."""
    outputs = {}

    def recorder(name):
        def record(module, inputs, output):
            call = name, sum(each == name for each, _ in outputs)
            outputs[call] = output.clone()
            return all_reduced[call].clone() if all_reduced else None

        return record

    for name in names:
        model.get_submodule(name).register_forward_hook(recorder(name))
    with torch.no_grad():
        run(model)
    return outputs
