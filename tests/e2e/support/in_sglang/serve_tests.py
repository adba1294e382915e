"""Run by SGLang's Python for engine_process.py: loads models with both loaders on gloo ranks.

A line of input is a request in JSON, and a line of output answers it.
"""

import functools
import json
import logging
import os
import sys
import traceback
import types

ANSWERS = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

import no_kernels  # noqa: E402, F401
import torch  # noqa: E402
from comparing import alike_when_fresh, differences, tensors_of  # noqa: E402
from forks import on_forks  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402

load_plugins()

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.arg_groups import model_path_hook  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp  # noqa: E402
from sglang.srt.distributed import bootstrap  # noqa: E402
from sglang.srt.eplb import expert_location  # noqa: E402
from sglang.srt.layers.moe import initialize_moe_config  # noqa: E402
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config  # noqa: E402
from sglang.srt.model_executor.model_runner_components import load_model_utils  # noqa: E402
from sglang.srt.model_executor.model_runner_components.weight_updater import (  # noqa: E402
    WeightUpdater,
)
from sglang.srt.model_loader import loader as loaders  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401
from sglang.srt.server_args import ServerArgs, prepare_server_args  # noqa: E402

ARGUMENTS = """--device cpu --dtype bfloat16 --context-length 64 --skip-tokenizer-init
    --attention-backend intel_amx --mem-fraction-static 0.1 --disable-radix-cache""".split()  # noqa: SIM905


def loaded(server_args, load_config, model_path, is_draft):
    config = ModelConfig.from_server_args(server_args, model_path, is_draft_model=is_draft)
    config = adjust_config_with_unaligned_cpu_tp(config, load_config, server_args.tp_size)
    shared_experts = loaders.resolve_model_shared_experts(config, load_config)
    loader, device = loaders.get_model_loader(load_config, config), DeviceConfig("cpu", 0)
    with runtime_context.get_model().override(shared_experts=shared_experts):
        with alike_when_fresh():
            model = loader.construct_model(model_config=config, device_config=device)
        return loader.load_weights(model=model, model_config=config, device_config=device), config


def update(model, config, folder, load_format):
    """By SGLang's own updater, in a stand-in for the runner that it belongs to."""
    runner = types.SimpleNamespace(
        model_config=config,
        device="cpu",
        gpu_id=0,
        get_model=lambda: model,
        update_model_fields=lambda *_, **__: None,
    )
    is_done, text = WeightUpdater.update_weights_from_disk.__wrapped__(runner, folder, load_format)
    assert is_done, text


def compare(server_args, folder, rank, scratch, is_draft=False, next_folder=None, adapter=None):
    ranks = runtime_context.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=0)
    runtime_context.publish(server_args, role="scheduler", ranks=ranks)
    bootstrap._init_parallel_groups(
        backend="gloo",
        dist_init_method=f"file://{scratch}/store",
        server_args=server_args,
        gpu_id=0,
    )
    config = ModelConfig.from_server_args(server_args)
    bootstrap.init_layer_runtime(model_config=config)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    torch.manual_seed(0)
    expert_location.set_global_expert_location_metadata(
        expert_location.compute_initial_expert_location_metadata(
            model_config=config, moe_ep_rank=runtime_context.get_parallel().moe_ep_rank
        )
    )
    # It repacks the weights for kernels that are absent.
    loaders.DefaultModelLoader.postprocess_weights = staticmethod(lambda model, target_device: None)
    ours = load_model_utils.build_model_selection_load_config(None)
    results = []
    for load_config, path, name in ((LoadConfig(), folder, "auto"), (ours, None, "tpload")):
        model, config = loaded(server_args, load_config, path, is_draft)
        if next_folder:
            update(model, config, next_folder, name)
        results.append(tensors_of(model))
        if adapter:  # As SGLang's LoRAAdapter reads one.
            reader = loaders.DefaultModelLoader(load_config)
            results[-1].update(reader._get_weights_iterator(reader.Source(adapter, None)))
    torch.distributed.barrier()
    return {"compared": len(results[1]), "different": differences(results[1], results[0])}


def parameters(folder, arguments, ours=None, extra=None, cache=None, **others):
    """`ours` is the model's name for tpload, if it is not `folder`."""
    settings = ["--load-format", "tpload", "--model-loader-extra-config", json.dumps(extra or {})]
    server_args = prepare_server_args(
        ["--model-path", ours or folder, *ARGUMENTS, *settings, *arguments]
    )
    work = functools.partial(compare, server_args, folder, **others)
    return on_forks(server_args.tp_size * server_args.pp_size, work, cache)


def load_formats(name):
    """What SGLang makes of each for that model. Only this one step runs, so nothing is fetched."""
    found = {}
    for given in ("auto", "tpload"):
        server_args = ServerArgs(model_path=name, load_format=given)
        model_path_hook.is_mistral_native_format = lambda _: False
        model_path_hook.handle_load_format(server_args)
        found[given] = model_path_hook.resolving_view(server_args).load_format
    return found


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, force=True)
    for line in sys.stdin:
        try:
            request = json.loads(line)
            answer = {"parameters": parameters, "load_formats": load_formats}[request.pop("task")](
                **request
            )
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), file=ANSWERS)
