"""What lies beside the weights travels with them, or is named."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import tpload
from support.checkpoints import write_hf
from support.command import run
from support.models import Llama

MODELING = """from transformers import LlamaForCausalLM
from .helper import MARK
class Own(LlamaForCausalLM):
    mark = MARK
"""


def add_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_models_own_code_still_runs_after_a_round_trip(folder, tmp_path, monkeypatch):
    write_hf(folder, Llama())
    config = Llama().hf_config() | {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    texts = {
        "modeling_own.py": MODELING,
        "helper.py": "MARK = 7\n",
        "LICENSE": "terms",
        "templates/deep/tools.jinja": "{{ tools }}",
    }
    add_files(folder, texts | {"config.json": json.dumps(config), ".cache/lock": ""})
    split, joined = tmp_path / "split", tmp_path / "joined"
    assert run("reshard", folder, split, "--tp", 2, ranks=2).succeeded().stderr == ""
    assert run("reshard", split, joined, "--to", "hf").succeeded().stderr == ""
    assert names_in(joined) == {*texts, "config.json", "model.safetensors"}
    assert {name: (joined / name).read_text() for name in texts} == texts

    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    assert AutoModelForCausalLM.from_pretrained(joined, trust_remote_code=True).mark == 7


def test_other_weights_and_large_files_are_named(folder):
    write_hf(folder, Llama())
    left = ["adapter_config.json", "model.onnx", "optimizer.pt"]
    add_files(folder, dict.fromkeys([*left, "original/params.json", "original/a.pth"], "{}"))
    save_file({"lora_A": torch.ones(2)}, folder / "adapter_model.safetensors")
    with (folder / "data.arrow").open("wb") as large:
        large.truncate(65 << 20)
    warning = run("reshard", folder, folder / "out", "--to", "hf").succeeded().stderr
    assert names_in(folder / "out") == {"config.json", "model.safetensors"}
    for name in [*left, "original/", "adapter_model.safetensors", "data.arrow"]:
        assert name in warning
    assert "out/" not in warning


@pytest.mark.parametrize("name", ["notes.txt", "mail/inbox"])
def test_a_file_among_others_takes_none_of_them_along(folder, tmp_path, name):
    add_files(folder, {name: "private", "tokenizer.json": "{}"})
    save_file({"weight": torch.ones(2)}, folder / "weights.safetensors")
    run("reshard", folder / "weights.safetensors", tmp_path / "out", "--to", "hf").succeeded()
    assert names_in(tmp_path / "out") == {"model.safetensors", "tokenizer.json"}


def test_an_adapter_beside_the_weights_is_named_with_its_option(folder):
    add_files(write_hf(folder, Llama()), {"adapter_config.json": "{}"})
    save_file({"lora_A": torch.ones(2)}, folder / "adapter_model.safetensors")
    for command in [("plan", folder), ("load", folder, "--device", "cpu")]:
        assert run(*command).succeeded().stderr.count(f"--adapter {folder}") == 1


def test_an_adapter_alone_does_not_lose_its_config_in_silence(folder, tmp_path):
    add_files(folder, {"adapter_config.json": "{}"})
    save_file({"lora_A": torch.ones(2)}, folder / "adapter_model.safetensors")
    warning = run("reshard", folder, tmp_path / "out").succeeded().stderr
    assert "adapter_config.json" in warning
    assert "--adapter" not in warning


def test_saving_a_load_names_what_it_leaves(folder, tmp_path):
    add_files(write_hf(folder, Llama()), {"model.gguf": "GGUF"})
    saving = run("load", folder, "--device", "cpu", "--save", tmp_path / "command", ranks=2)
    assert saving.succeeded().stderr.count("model.gguf") == 1
    weights = tpload.load(folder, device="cpu")
    with pytest.warns(tpload.LoadWarning, match=r"not copied.*model\.gguf"):
        tpload.save(weights, tmp_path / "library")
