"""Loads a model with both loaders on gloo ranks, and compares them before vLLM repacks anything."""

import dataclasses
import functools

import torch
from comparing import alike_when_fresh, differences, tensors_of
from vllm import _cpu_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.utils.torch_utils import set_default_torch_dtype

SETTINGS = {
    "dtype": "bfloat16",
    "max_model_len": 64,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "distributed_executor_backend": "mp",
}


@dataclasses.dataclass
class Ours:
    """How tpload's load differs from the default loader's."""

    ours: str | None = None
    """The model's name."""
    model_weights: str = ""
    extra: dict = dataclasses.field(default_factory=dict)


def prepare(folder, engine, secondary=None, iterates=False, **changes):
    """`secondary` is a further source.

    If it `iterates`, the last rank also asks for the stored tensors, alone and outside a load.
    """
    ours = Ours(**changes)
    usual = EngineArgs(model=folder, **SETTINGS | engine).create_engine_config()
    with_tpload = EngineArgs(
        model=ours.ours or folder,
        model_weights=ours.model_weights,
        load_format="tpload",
        model_loader_extra_config=ours.extra,
        **SETTINGS | engine,
    ).create_engine_config()
    for model in models_of(usual):
        get_model_architecture(model)  # Imports it once for all ranks.
    work = functools.partial(compare, usual, with_tpload, secondary, iterates)
    return usual.parallel_config.world_size_across_dp, work


def models_of(config):
    draft = config.speculative_config
    return [config.model_config, *([draft.draft_model_config] if draft else [])]


def do_without_kernels():
    """Layers ask for these as they are built, or need them to quantise during the load."""
    torch.cpu._is_amx_tile_supported = lambda: True
    _cpu_ops._supports_cpu_fp8_w8a16 = True
    torch.ops._C.convert_weight_packed = lambda weight: weight
    torch.ops._C.static_scaled_fp8_quant = lambda out, values, scale, _: out.copy_(values / scale)
    cpu_moe.CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)


def loaded(config, secondary, iterates):
    tensors = {}
    for number, model_config in enumerate(models_of(config)):
        config.compilation_config.static_forward_context.clear()
        loader = get_model_loader(config.load_config)
        with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
            with alike_when_fresh():
                model = loader.create_model(config, model_config)
            if secondary:
                model.secondary_weights = [loader.Source(revision=None, **secondary)]
            loader.load_weights(model, model_config)
        tensors |= {f"{number}.{name}": each for name, each in tensors_of(model).items()}
    if iterates:
        tensors.update(get_model_loader(config.load_config).get_all_weights(model_config, None))
    return tensors


def compare(usual, with_tpload, secondary, iterates, rank, scratch):
    do_without_kernels()
    parallel = usual.parallel_config
    replica, rank = divmod(rank, parallel.world_size)
    for config in (usual, with_tpload):
        config.parallel_config.rank = rank
        config.parallel_config.data_parallel_rank = replica
        config.parallel_config.data_parallel_index = replica
    with set_current_vllm_config(usual):
        # vLLM would look for its replicas on a port.
        torch.distributed.init_process_group(
            "gloo",
            f"file://{scratch}/store",
            world_size=parallel.world_size_across_dp,
            rank=replica * parallel.world_size + rank,
        )
        distributed.init_distributed_environment(parallel.world_size, rank, "", rank, "gloo")
        distributed.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
    assert distributed.get_dp_group().world_size == parallel.data_parallel_size
    iterates &= rank == parallel.world_size - 1
    with torch.no_grad():
        expected, found = (loaded(each, secondary, iterates) for each in (usual, with_tpload))
    torch.distributed.barrier()
    return {"compared": len(found), "different": differences(found, expected)}
