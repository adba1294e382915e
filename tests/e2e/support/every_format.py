"""One model in each of the main formats, by the formats' own writers."""

import json

import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from support.checkpoints import write_hf, write_meta
from support.gloo import on_gloo_ranks
from support.megatron import llama_args, write_megatron
from support.models import Llama

# Its files are larger than what is fetched with a header.
MODEL = Llama(heads=24, kv_heads=12, head_dim=16, vocabulary=600)
FORMATS = ["safetensors", "meta", "megatron", "dcp"]


def _save_dcp(folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(whole, mesh, [Shard(whole.ndim - 1)], src_data_rank=None)
        for name, whole in MODEL.hf_tensors().items()
    }
    dcp.save(state, checkpoint_id=folder)


def write_format(form, folder):
    """Gives the options of a load, and the tensors that it should give."""
    if form == "meta":
        write_meta(folder, MODEL, 2)
        return [], MODEL.meta_tensors()
    if form == "safetensors":
        write_hf(folder, MODEL, files=3)
    elif form == "megatron":
        write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, 2, 2), [[[0]], [[1]]])
    else:
        on_gloo_ranks(2, _save_dcp, folder)
        (folder / "config.json").write_text(json.dumps(MODEL.hf_config()))
    return ["--layout", "hf"], MODEL.hf_tensors()
