"""Runs transformers' own forward pass on each rank's slices, as tensor parallelism would.

Wherever the ranks would all-reduce, their outputs must sum to the whole model's. Nothing here
knows which axis is split or how a fused tensor is ordered, so a wrong rule cannot agree with it.
"""

import copy
import inspect
import re

import torch

from support.bits import assert_same_bits
from support.families import IMAGE_TOKEN

# The modules that end an attention or a feed-forward block.
REDUCED = re.compile(
    r"\.(o_proj|down_proj|self_attn\.out_proj|c_proj|fc2|linear_2|experts|o|wo"
    r"|attention\.dense|output\.dense|dense_4h_to_h)$"
)
HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads", "split_size", "inner_dim")


def assert_ranks_compute_the_model(saved, ranks):
    whole = _reduced_outputs(saved.module)
    assert whole
    vocabulary = _joined_vocabulary(saved, ranks)
    parts = [
        _reduced_outputs(_module_of_rank(saved, held | vocabulary, rank, len(ranks)), whole)
        for rank, held in enumerate(ranks)
    ]
    for name, expected in whole.items():
        summed = sum(part[name] for part in parts)
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(
            summed, expected, rtol=0, atol=tolerance, msg=f"the ranks do not add up at {name}"
        )


def _joined_vocabulary(saved, ranks):
    """Checks the tensors that are split by token, and gives them whole."""
    size = getattr(saved.module.config.get_text_config(), "vocab_size", None)
    joined = {}
    for name, whole in saved.tensors.items():
        if whole.shape[:1] == (size,) and not name.endswith("token_embedding.weight"):
            padding = whole.new_zeros(-size % len(ranks), *whole.shape[1:])
            rows = torch.cat([held[name] for held in ranks])
            assert_same_bits(rows, torch.cat([whole, padding]), name)
            joined[name] = whole
    return joined


def _module_of_rank(saved, held, rank, tp):
    # transformers renames and stacks tensors as it loads them: follow them by their values.
    slice_of = {whole.numpy().tobytes(): held[name] for name, whole in saved.tensors.items()}

    def sliced(whole):
        if (found := slice_of.get(whole.numpy().tobytes())) is not None:
            return found
        if whole.ndim == 3:
            return torch.stack([sliced(expert) for expert in whole])
        return torch.cat([sliced(half) for half in whole.chunk(2)])

    module = copy.deepcopy(saved.module)
    wholes = saved.module.state_dict()
    slices = {name: sliced(whole) for name, whole in wholes.items()}
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = slices[name]
        if tensor.shape == wholes[name].shape:
            assert_same_bits(tensor.data, wholes[name], f"rank {rank}, {name}")
            weight = re.sub(r"_bias$", "", re.sub(r"\.bias$", ".weight", name))
            if rank > 0 and weight in slices and slices[weight].shape != wholes[weight].shape:
                tensor.data = torch.zeros_like(tensor)  # A row-parallel bias is added once.
    _divide_sizes(module, tp)
    return module


def _divide_sizes(model, tp):
    for module in model.modules():
        if type(module).__name__ == "Conv1D":
            module.nx, module.nf = module.weight.shape
        if not type(module).__name__.endswith("Attention") or "Multihead" in type(module).__name__:
            continue
        for name in HEAD_COUNTS:
            if hasattr(module, name):
                setattr(module, name, getattr(module, name) // tp)
        if hasattr(module, "num_key_value_groups"):
            config = module.config = copy.copy(module.config)
            config.num_attention_heads //= tp
            module.num_key_value_heads = max(1, config.num_key_value_heads // tp)
            module.num_key_value_groups = config.num_attention_heads // module.num_key_value_heads


def _reduced_outputs(model, all_reduced=None):
    """With `all_reduced`, the pass goes on from those outputs rather than from its own."""
    outputs = {}

    def recorder(name):
        def record(module, inputs, output):
            outputs[name] = output.clone()
            return all_reduced[name].clone() if all_reduced else None

        return record

    hooks = [
        module.register_forward_hook(recorder(name))
        for name, module in model.named_modules()
        if REDUCED.search(name)
    ]
    with torch.no_grad():
        model(**_inputs(model))
    for hook in hooks:
        hook.remove()
    assert len(outputs) == len(hooks), "a block did not run"
    return outputs


def _inputs(model):
    config, generator = model.config, torch.Generator().manual_seed(0)
    tokens = torch.randint(3, IMAGE_TOKEN, (1, 16), generator=generator)
    if hasattr(config, "image_token_index"):
        tokens[0, 2:11] = IMAGE_TOKEN
    image = getattr(getattr(config, "vision_config", config), "image_size", 1)
    sides = [image] * 2 if isinstance(image, int) else image
    inputs = {
        "input_ids": tokens[None] if "MultipleChoice" in type(model).__name__ else tokens,
        "decoder_input_ids": tokens[:, :5],
        "pixel_values": torch.randn(1, 3, *sides, generator=generator),
    }
    if getattr(config, "add_cross_attention", False):
        inputs["encoder_hidden_states"] = torch.randn(1, 3, config.hidden_size, generator=generator)
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
