"""Recorded rearrangements, read through the pipeline, against torch's on the real tensors."""

import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter

import tpload
from support.bits import assert_same_bits
from support.checkpoints import write_safetensors
from support.gloo import on_gloo_ranks
from support.resharding import reshard

SHAPE = (4, 6, 8)
CASES = 150


def rearranged(seed, a, b):
    """The same few steps for the same seed."""
    draw = random.Random(seed)
    tensor = draw.choice([torch.cat, torch.stack])([a, b], draw.randrange(-3, 3))
    for _ in range(draw.randrange(1, 5)):
        axis, other = (draw.randrange(tensor.ndim) for _ in range(2))
        length = tensor.shape[axis]
        divisor = draw.choice([n for n in range(1, length + 1) if length % n == 0])
        every = slice(draw.randrange(length), None, draw.randrange(1, 4))
        steps = [
            lambda t, i=axis, j=other: t.transpose(i, j),
            lambda t, i=axis, j=other: t.flatten(min(i, j), max(i, j)),
            lambda t, i=axis, n=divisor: t.unflatten(i, (n, -1)) if t.ndim < 6 else t.squeeze(),
            lambda t, i=axis, part=every: t[(slice(None),) * i + (part,)],
            lambda t, i=axis: torch.cat(t.chunk(3, i)[::-1], i),
            lambda t, i=axis, j=other: torch.stack(t.unbind(i), j),
        ]
        tensor = draw.choice(steps)(tensor)
        tensor = tensor if tensor.ndim else tensor[None]
    return tensor.contiguous()


class Rearrange(ConversionOps):
    def convert(self, input_dict, full_layer_name, **_):
        seed = int(full_layer_name.split(".")[1])
        return {"joined": rearranged(seed, input_dict["left"][0], input_dict["right"][0])}


class Rearranged(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, shapes):
        super().__init__(transformers.PreTrainedConfig())
        self.cases = torch.nn.ModuleList(
            torch.nn.ParameterDict({"joined": torch.zeros(shape)}) for shape in shapes
        )
        self.post_init()


def write_in_pieces(folder, tensors):
    mesh = init_device_mesh("cpu", (3,))
    pieces = {
        name: distribute_tensor(tensor, mesh, [Shard(i % 3)], src_data_rank=None)
        for i, (name, tensor) in enumerate(tensors.items())
    }
    dcp.save(pieces, checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:transformers' own code")
@pytest.mark.parametrize("form", ["safetensors", "in pieces", "with digests"])
def test_any_rearrangement_gives_torchs_result(folder, tmp_path, form):
    torch.manual_seed(0)
    pairs = [(torch.randn(SHAPE), torch.randn(SHAPE)) for _ in range(CASES)]
    stored = {f"cases.{i}.left": pair[0] for i, pair in enumerate(pairs)}
    stored |= {f"cases.{i}.right": pair[1] for i, pair in enumerate(pairs)}
    if form == "in pieces":
        on_gloo_ranks(3, write_in_pieces, folder, stored)
    else:
        write_safetensors(folder, stored)
    if form == "with digests":
        folder = reshard(folder, tmp_path / "saved")
    expected = [rearranged(seed, *pair) for seed, pair in enumerate(pairs)]
    converter = WeightConverter(["left", "right"], "joined", [Rearrange()])
    conversion_mapping.register_checkpoint_conversion_mapping("Rearranged", [converter], True)
    model = Rearranged([each.shape for each in expected])

    report = tpload.load_into(model, folder, verify=True).report
    for seed, (case, wanted) in enumerate(zip(model.cases, expected, strict=True)):
        assert_same_bits(case["joined"].detach(), wanted, f"case {seed}")
    assert set(report["fallbacks"].values()) <= {"it cuts the stored rows too finely"}
    assert len(report["fallbacks"]) < CASES // 5
