"""Run by vLLM's Python for shards.py: loads folders into vLLM's models, on gloo ranks of the CPU.

A line of input is a request in JSON. A line of output answers it with null, or with why it failed.
This process does the slow imports, and forks fresh ranks for each request.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
from pathlib import Path

ANSWERS = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # vLLM logs to stdout.

import torch  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers.attention import MLAAttention  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.model_loader.utils import get_model_architecture  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402

DEADLINE = 300


def do_without_kernels():
    """No model runs here, so any attention back end will do for one that the CPU lacks."""
    choose, build = CpuPlatform.get_attn_backend_cls, MLAAttention.__init__

    def choose_dense(selected_backend, attn_selector_config, **others):
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False), **others)

    def build_dense(self, *arguments, **others):
        build(self, *arguments, **others | {"use_sparse": False})

    CpuPlatform.get_attn_backend_cls = staticmethod(choose_dense)
    MLAAttention.__init__ = build_dense


def models_of(config):
    draft = config.speculative_config
    return [config.model_config, *([draft.draft_model_config] if draft else [])]


def loaded_values(config, model_config):
    loader = get_model_loader(config.load_config)
    model = loader.create_model(config, model_config)
    tensors = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    for tensor in tensors:
        # Some are narrow whatever the model's dtype, and fresh memory may hold earlier values.
        tensor.data = tensor.data.float().zero_()
    loader.load_weights(model, model_config)
    return [each.detach().flatten() for each in tensors]


def run_rank(config, rank, results):
    tp = config.parallel_config.tensor_parallel_size
    try:
        with set_current_vllm_config(config), torch.no_grad():
            distributed.init_distributed_environment(
                tp, rank, f"file://{results}/store", rank, backend="gloo"
            )
            distributed.ensure_model_parallel_initialized(tp, 1)
            values = [each for model in models_of(config) for each in loaded_values(config, model)]
            torch.save(torch.cat(values), results / f"{rank}.pt")
            torch.distributed.barrier()
    except Exception:
        (results / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def serve(folder, results, tp, with_mtp, engine):
    settings = {
        "dtype": "float32",
        "max_model_len": 64,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "tensor_parallel_size": tp,
        "distributed_executor_backend": "mp",
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 1} if with_mtp else None,
    }
    config = EngineArgs(model=folder, **settings | engine).create_engine_config()
    for model in models_of(config):
        get_model_architecture(model)  # Imports it once for all ranks.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(config, r, Path(results))) for r in range(tp)]
    for rank in ranks:
        rank.start()
    # The first to end has either failed, or passed the barrier with the others.
    multiprocessing.connection.wait([rank.sentinel for rank in ranks], DEADLINE)
    for rank in ranks:
        rank.kill()
        rank.join()
    errors = sorted(Path(results).glob("*.error"))
    if errors or len(list(Path(results).glob("*.pt"))) < tp:
        return "\n".join(path.read_text() for path in errors) or "a rank crashed or hung"
    return None


def main():
    do_without_kernels()
    # It would import all of vLLM again for each model, to keep CUDA out of this process.
    registry._run_in_subprocess = lambda work: work()
    torch.ops._C.gelu_quick = None  # Qwen2-VL looks this kernel up as it is built.
    torch.cuda.Stream = torch.cuda.Event = object  # Kimi Linear makes these on any platform.
    for line in sys.stdin:
        try:
            failure = serve(**json.loads(line))
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=ANSWERS)


if __name__ == "__main__":
    main()
