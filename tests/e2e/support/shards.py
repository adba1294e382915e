"""Which elements of each stored tensor a rank holds, in tpload and in vLLM.

Every element gets a value of its own, by which it is found however an engine renames, fuses,
stacks or transposes it. Holdings are a list by rank of {stored name: mask of the elements held}.
"""

import atexit
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.bits import assert_ranks_hold
from support.command import WARNING, run
from support.resharding import read_hf, reshard
from support.saved import read_ranks

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
VLLM_PYTHON = CACHE / "tpload" / "vllm" / "bin" / "python"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONSAFEPATH": "1",  # Or this folder's modules would hide others of their names.
}
MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")

# The first value, and the step between bit patterns. The ranges lie far apart, and their steps keep
# values distinct when an engine holds -exp(A_log), or 1 + a norm's weight.
TAGS = {"matrix": (2.0**-40, 1), "A_log": (1.0, 64), "vector": (2.0**22, 8)}


class VllmCannotLoadError(Exception):
    """Holds vLLM's traceback."""


def _kind(name, tensor):
    return "A_log" if name.endswith("A_log") else "vector" if tensor.ndim < 2 else "matrix"


def tag(folder):
    """Rewrites a folder's floating tensors as fp32, with no value twice."""
    following = {kind: torch.tensor(first).view(torch.int32) for kind, (first, _) in TAGS.items()}
    for path in sorted(folder.glob("model*.safetensors")):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                kind = _kind(name, tensor)
                steps = torch.arange(tensor.numel() + 1, dtype=torch.int32) * TAGS[kind][1]
                bits = following[kind] + steps
                tensors[name] = bits[:-1].view(torch.float32).reshape(tensor.shape)
                following[kind] = bits[-1]
        save_file(tensors, path, {"format": "pt"})
    return folder


def holdings(folder, values_by_rank):
    """From all the fp32 values that each rank has of a tagged folder, in any order."""
    stored = {name: each for name, each in read_hf(folder).items() if each.is_floating_point()}

    def masks(values):
        values = values.flatten().nan_to_num().sort().values

        def has(wanted):
            return values[torch.searchsorted(values, wanted).clamp(max=len(values) - 1)] == wanted

        def mask(name, tensor):
            kind = _kind(name, tensor)
            if kind == "matrix":
                return has(tensor)
            if kind == "vector":
                return has(tensor) | has(tensor + 1)
            # The last bit of an exponential differs between versions of torch.
            bits = (-tensor.exp()).view(torch.int32)
            forms = [tensor, *((bits + error).view(torch.float32) for error in (-1, 0, 1))]
            return torch.stack([has(form) for form in forms]).any(0)

        return {name: mask(name, tensor) for name, tensor in stored.items()}

    return [masks(values) for values in values_by_rank]


def our_holdings(folder, tp=2, *options):
    """By `tpload reshard`, which must not warn, and must merge the ranks back bit for bit."""
    with tempfile.TemporaryDirectory() as scratch:
        split, merged = Path(scratch, "split"), Path(scratch, "merged")
        outcome = run("reshard", folder, split, "--tp", tp, "--dtype", "fp32", *options).succeeded()
        assert WARNING not in outcome.stderr
        assert_ranks_hold(read_ranks(reshard(split, merged, "--tp", 1)), [read_hf(folder)])
        values = [
            torch.cat([each.flatten() for each in held.values() if each.is_floating_point()])
            for held in read_ranks(split)
        ]
    return holdings(folder, values)


def start_answering(command, variables):
    """A process that answers lines until its input ends, and its log."""
    log = tempfile.TemporaryFile("a+")  # noqa: SIM115
    process = subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
    )
    atexit.register(process.communicate)
    return process, log


@functools.cache
def _vllm():
    """One process serves all tests, since importing vLLM is slow."""
    return start_answering(
        [VLLM_PYTHON, Path(__file__).with_name("vllm_ranks.py")], VLLM_ENVIRONMENT
    )


def vllm_holdings(folder, tp=2, with_mtp=None, **engine):
    """By vLLM's own model and loader, before it repacks weights for its kernels.

    The draft model counts too if the config has MTP layers, unless `with_mtp` says otherwise.
    `engine` goes to vLLM's EngineArgs. Skips the test without vLLM, which reads names and configs
    as they are published, and not always as transformers saves them.
    """
    if not any(VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm")):
        pytest.skip("vLLM is not installed; tests/install_long.sh does that")
    if with_mtp is None:
        config = json.loads((folder / "config.json").read_text())
        with_mtp = any(map((config | config.get("text_config", {})).get, MTP_COUNTS))
    process, log = _vllm()
    with tempfile.TemporaryDirectory() as results:
        request = {"folder": str(folder), "results": results, "tp": tp, "with_mtp": with_mtp}
        print(json.dumps(request | {"engine": engine}), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            _vllm.cache_clear()
            log.seek(0)
            pytest.fail(f"vLLM's process ended:\n{log.read()[-4000:]}")
        if failure := json.loads(answer):
            raise VllmCannotLoadError(failure)
        return holdings(folder, [torch.load(f"{results}/{rank}.pt") for rank in range(tp)])


def _extent(mask):
    held = mask.nonzero()
    spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in held.T) if len(held) else ""
    return f"{len(held)} elements within [{spans}]"


def assert_held_alike(ours, theirs, but=()):
    """Returns the names of which the engine holds nothing. Those in `but` are not compared."""
    assert len(ours) == len(theirs)
    unheld = {name for name in ours[0] if not any(rank[name].any() for rank in theirs)}
    differences = [
        f"{name}, rank {rank}: ours {_extent(mask)}, theirs {_extent(other[name])}"
        for rank, (own, other) in enumerate(zip(ours, theirs, strict=True))
        for name, mask in own.items()
        if name not in unheld and name not in but and not torch.equal(mask, other[name])
    ]
    assert not differences, "held differently:\n" + "\n".join(differences)
    return unheld
