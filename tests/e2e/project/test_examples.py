"""The programs in examples/, against transformers."""

import json
import os
import re
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_safetensors
from support.command import BUILD
from support.inference import (
    PROMPT,
    TOKENS,
    download,
    gpt2_config,
    greedy_logits,
    llama_config,
    write_as_meta,
    write_model,
)
from support.models import Llama
from support.programs import EXAMPLES, ROOT, mpirun, output_of, torchrun
from support.reference import slices
from support.saved import read_ranks

LONG = pytest.mark.long


def assert_generates(command, expected, tmp_path):
    file = tmp_path / "logits"
    output = output_of(*command, *PROMPT, "--count", TOKENS, "--logits", file)
    assert output.split() == [str(token) for token in expected.argmax(-1).tolist()]
    logits = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
    torch.testing.assert_close(logits.view(TOKENS, -1), expected, rtol=0, atol=1e-3)


def cpp_example(folder, ranks):
    return [*mpirun(ranks), BUILD / "example_generate", folder, "--cpu", "--uneven"]


def test_cpp_generates_with_gpt2(folder, tmp_path):
    expected = greedy_logits(write_model(folder, gpt2_config()))
    assert_generates(cpp_example(folder, 2), expected, tmp_path)


def test_cpp_generates_from_two_meta_shards_on_three_ranks(folder, tmp_path):
    model = write_model(tmp_path / "original", llama_config())
    write_as_meta(folder, model, 2)
    assert_generates(cpp_example(folder, 3), greedy_logits(model), tmp_path)


@LONG
@pytest.mark.parametrize("model_id", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_cpp_generates_with_a_real_model(model_id, tmp_path):
    folder = download(model_id)
    expected = greedy_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    for ranks in (1, 2, 3):
        assert_generates(cpp_example(folder, ranks), expected, tmp_path)


def test_python_generates_with_dtensors_under_torchrun(folder, tmp_path):
    expected = greedy_logits(write_model(folder, llama_config(tie_word_embeddings=True)))
    command = [*torchrun(2), EXAMPLES / "generate.py", "--device", "cpu", folder]
    assert_generates(command, expected, tmp_path)


@pytest.mark.parametrize(
    "program", [[BUILD / "example_load"], [sys.executable, EXAMPLES / "load.py"]], ids=["cpp", "py"]
)
def test_load_examples_hold_slices_under_mpirun(folder, program):
    model = Llama()
    output = output_of(*mpirun(2), "-x", "CUDA_VISIBLE_DEVICES=", *program, write_hf(folder, model))
    assert output.count(f"[{model.ffn // 2}, {model.hidden}]") == 2


def test_load_into_example_predicts_the_next_token(folder, monkeypatch, capsys):
    expected = greedy_logits(write_model(folder, llama_config()), [1, 2, 3])[0].argmax()
    monkeypatch.setattr(sys, "argv", ["load_into.py", str(folder)])
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / "load_into.py"))
    assert capsys.readouterr().out == f"{expected}\n"


def test_from_pretrained_example_generates_under_torchrun(folder):
    write_model(folder, llama_config(num_hidden_layers=1))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    expected = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).tolist()
    on_host = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = output_of(*torchrun(2), EXAMPLES / "from_pretrained.py", folder, environment=on_host)
    assert output.count(str(expected)) == 2


def test_readme_shows_only_examples_that_are_run():
    if not (ROOT / "README.md").exists():
        pytest.skip("there is no README.md")
    blocks = re.findall(r"```(?:cpp|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert blocks
    names = ("load.cpp", "load.py", "load_into.py", "from_pretrained.py")
    run_here = [(EXAMPLES / name).read_text() for name in names]
    for block in blocks:
        assert any(block in program for program in run_here)


def test_a_trainer_updates_a_model_in_another_job_after_each_step(folder):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}
    write_model(folder, llama_config(**heads, vocab_size=96, intermediate_size=60))
    on_host = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def logits_of(ranks, program, *options):
        command = [*torchrun(ranks), EXAMPLES / program, folder, "--address", address, *options]
        lines = output_of(*command, environment=on_host).splitlines()
        return torch.tensor([json.loads(line) for line in lines])

    with ThreadPoolExecutor() as jobs:
        trained = jobs.submit(logits_of, 2, "train.py", "--servers", 3)
        served = logits_of(3, "serve.py", "--trainers", 2)
    assert len(served) == 3
    assert (served[1:] - served[:-1]).abs().amax(1).min() > 1e-2
    torch.testing.assert_close(served, trained.result())


def test_cpp_fills_three_ranks_from_two(tmp_path):
    model = Llama()
    zeros = {name: torch.zeros_like(tensor) for name, tensor in model.hf_tensors().items()}
    write_safetensors(tmp_path / "old", zeros, model.hf_config())
    write_hf(tmp_path / "new", model)
    command = [*mpirun(5), "-x", "CUDA_VISIBLE_DEVICES=", BUILD / "example_transfer", "old", "new"]
    assert output_of(*command, cwd=tmp_path) == f"{byte_count(zeros)} bytes over mpi\n"
    assert_ranks_hold(read_ranks(tmp_path / "received"), slices(model.hf_tensors(), model, 3))
