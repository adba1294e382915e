"""Generates with a whole engine, before and after it reloads its weights."""

import contextlib
import functools
import multiprocessing
import os

import plain_worker
from vllm import LLM, SamplingParams
from vllm.v1.executor import multiproc_executor

PROMPTS = [{"prompt_token_ids": ids} for ids in ([5, 17, 9, 33, 8], [40, 3, 21])]


def prepare(**request):
    return 1, functools.partial(run_engine, **request)


def generate(engine):
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    answers = engine.generate(PROMPTS, sampling, use_tqdm=False)
    return [list(each.outputs[0].token_ids) for each in answers]


@contextlib.contextmanager
def started(folder, tp, reload_mode, **settings):
    os.environ["VLLM_RELOAD_MODE"] = reload_mode
    # The CPU's platform insists on spawning, and then each worker would import all of vLLM again.
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    engine = LLM(
        folder,
        tensor_parallel_size=tp,
        worker_cls=f"{plain_worker.__name__}.PlainWorker",
        dtype="float32",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        kv_cache_memory_bytes=32 << 20,
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=len(PROMPTS),
        **settings,
    )
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def run_engine(_rank, _scratch, folder, next_folder, load_format, tp, reload_mode):
    with started(folder, tp, reload_mode, load_format=load_format) as engine:
        first, places = generate(engine), engine.collective_rpc("addresses")
        engine.collective_rpc("reload_weights", kwargs={"weights_path": next_folder})
        stayed = engine.collective_rpc("addresses") == places
        return {"first": first, "reloaded": generate(engine), "stayed": stayed}
