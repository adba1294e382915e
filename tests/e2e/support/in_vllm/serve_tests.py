"""Run by vLLM's Python for engine_process.py, with the set-up and the requests of vllm_ranks.py.

An answer is a list of what the forked processes returned, or a text that says why they failed.
"""

import importlib.util
import os
from pathlib import Path

# First, since it takes stdout for the answers before vLLM can log there.
_spec = importlib.util.spec_from_file_location("ranks", Path(__file__).parents[1] / "vllm_ranks.py")
vllm_ranks = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(vllm_ranks)

import parameters  # noqa: E402
import tokens  # noqa: E402
import updates  # noqa: E402
from forks import on_forks  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402


def serve(task, cache=None, variables=(), **request):
    os.environ.update(variables)
    tasks = {"parameters": parameters, "tokens": tokens, "updates": updates}
    return on_forks(*tasks[task].prepare(**request), cache)


if __name__ == "__main__":
    load_general_plugins()
    vllm_ranks.serve = serve
    vllm_ranks.main()
