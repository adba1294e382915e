"""The vLLM plug-in, as far as it runs without vLLM's engine: see docs/python.md."""

import importlib.metadata
import importlib.util
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.models import Llama

LOADERS = "vllm.model_executor.model_loader"
MODEL = Llama(tied=True)


class BaseModelLoader(ABC):
    def __init__(self, load_config):
        self.load_config = load_config

    @abstractmethod
    def download_model(self, model_config): ...

    @abstractmethod
    def load_weights(self, model, model_config): ...


def stand_in_for_loaders(patch):
    registry = {}
    loaders = SimpleNamespace(
        register_model_loader=lambda name: lambda kind: registry.setdefault(name, kind),
        get_model_loader=lambda config: registry[config.load_format](config),
    )
    patch.setitem(sys.modules, LOADERS, loaders)
    base = SimpleNamespace(BaseModelLoader=BaseModelLoader)
    patch.setitem(sys.modules, f"{LOADERS}.base_loader", base)


def run_installed_loaders(patch):
    """vLLM's own base class and registry, with mocks for all that they import from vLLM."""
    package = importlib.util.find_spec("vllm")
    if package is None:
        pytest.skip("vLLM is not installed; `pip install --no-deps vllm` is enough")
    folder = Path(package.origin).parent / "model_executor" / "model_loader"
    for name, file in [(f"{LOADERS}.base_loader", "base_loader.py"), (LOADERS, "__init__.py")]:
        for words in map(str.split, (folder / file).read_text().splitlines()):
            is_import = len(words) > 1 and words[0] in ("from", "import")
            if is_import and words[1].startswith("vllm") and words[1] not in sys.modules:
                patch.setitem(sys.modules, words[1], MagicMock())
        patch.setitem(sys.modules, "vllm", MagicMock())
        spec = importlib.util.spec_from_file_location(name, folder / file)
        patch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])


@pytest.fixture(params=[stand_in_for_loaders, run_installed_loaders], ids=["stand-in", "installed"])
def load_weights(request, monkeypatch):
    request.param(monkeypatch)
    [plugin] = importlib.metadata.entry_points(group="vllm.general_plugins", name="tpload")
    plugin.load()()

    def load(model, folder, stages=1, quantization=None):
        groups = SimpleNamespace(
            get_tp_group=lambda: SimpleNamespace(cpu_group=None),
            get_pp_group=lambda: SimpleNamespace(world_size=stages),
        )
        monkeypatch.setitem(sys.modules, "vllm.distributed", groups)
        settings = SimpleNamespace(load_format="tpload", model_loader_extra_config={"threads": 2})
        described = SimpleNamespace(
            model=str(folder),
            hf_config=SimpleNamespace(model_type="llama"),
            quantization=quantization,
        )
        sys.modules[LOADERS].get_model_loader(settings).load_weights(model, described)

    return load


def as_vllm_holds(stored):
    held = dict(stored)
    for layer in range(MODEL.layers):
        for fused, parts in [
            ("self_attn.qkv", ["self_attn.q", "self_attn.k", "self_attn.v"]),
            ("mlp.gate_up", ["mlp.gate", "mlp.up"]),
        ]:
            names = [f"model.layers.{layer}.{part}_proj.weight" for part in [fused, *parts]]
            held[names[0]] = torch.cat([held.pop(name) for name in names[1:]])
    table = held["model.embed_tokens.weight"]
    padded = torch.nn.functional.pad(table, (0, 0, 0, -len(table) % 64))
    return held | dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], padded)


def model_like(tensors):
    blanks = {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
    return blanks, SimpleNamespace(named_parameters=lambda remove_duplicate: blanks.items())


def test_fills_fused_and_padded_parameters(load_weights, folder):
    expected = as_vllm_holds(MODEL.hf_tensors())
    blanks, model = model_like(expected)
    load_weights(model, write_hf(folder, MODEL))
    assert_ranks_hold([blanks], [expected])


def test_a_stage_takes_its_layers_and_misses_none(load_weights, folder, tmp_path):
    stored = MODEL.hf_tensors()
    expected = {name: t for name, t in as_vllm_holds(stored).items() if "layers.0" not in name}
    blanks, model = model_like(expected)
    load_weights(model, write_hf(folder, MODEL), stages=2)
    assert_ranks_hold([blanks], [expected])
    del stored["model.norm.weight"]
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        load_weights(model, write_safetensors(tmp_path / "short", stored, MODEL.hf_config()), 2)


def test_refuses_what_vllm_would_repack(load_weights, folder):
    with pytest.raises(ValueError, match="--load-format auto"):
        load_weights(None, folder, quantization="gptq")
