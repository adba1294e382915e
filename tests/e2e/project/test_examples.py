"""The programs in examples/, against transformers."""

import re
import runpy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import META_AXES, write_hf, write_meta_shards
from support.command import BUILD
from support.inference import (
    PROMPT,
    TOKENS,
    download,
    gpt2_config,
    greedy_logits,
    llama_config,
    write_model,
)
from support.models import Llama
from support.programs import EXAMPLES, ROOT, mpirun, output_of, torchrun

LONG = pytest.mark.long
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.": "attention.",
    "mlp.": "feed_forward.",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
} | {f"{letter}_proj": f"w{letter}" for letter in "qkvo"}


def assert_generates(command, expected, tmp_path):
    file = tmp_path / "logits"
    output = output_of(*command, *PROMPT, "--count", TOKENS, "--logits", file)
    assert output.split() == [str(token) for token in expected.argmax(-1).tolist()]
    logits = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
    torch.testing.assert_close(logits.view(TOKENS, -1), expected, rtol=0, atol=1e-3)


def cpp_example(folder, ranks):
    return [*mpirun(ranks), BUILD / "example_generate", folder, "--cpu", "--uneven"]


def write_as_meta(folder, model, count):
    config = model.config
    shards = [{} for _ in range(count)]
    for name, whole in model.state_dict().items():
        for ours, theirs in META_NAMES.items():
            name = name.replace(ours, theirs)
        module = name.split(".")[-2]
        if module in ("wq", "wk"):  # Meta has each head's rows in pairs, not in halves.
            whole = whole.view(-1, 2, config.head_dim // 2, config.hidden_size)
            whole = whole.transpose(1, 2).flatten(0, 2)
        axis = (META_AXES | {"tok_embeddings": 1}).get(module)
        for index, shard in enumerate(shards):
            shard[name] = (whole if axis is None else whole.chunk(count, axis)[index]).clone()
    params = {
        "dim": config.hidden_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
    }
    write_meta_shards(folder, shards, params)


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


def test_readme_shows_only_examples_that_are_run():
    if not (ROOT / "README.md").exists():
        pytest.skip("there is no README.md")
    blocks = re.findall(r"```(?:cpp|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert blocks
    run_here = [(EXAMPLES / name).read_text() for name in ("load.cpp", "load.py", "load_into.py")]
    for block in blocks:
        assert block in run_here
