"""`python -m tpload.describe`, on a model with code of its own and on transformers' families."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import own_model
from support.inspection import facts_of
from support.outside_splits import assert_ranks_add_up, split_names, vocabulary_names
from support.shards import our_holdings, tag
from support.tiny_families import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


def describe(*arguments, scratch):
    return subprocess.run(
        [sys.executable, "-m", "tpload.describe", *map(str, arguments)],
        env=os.environ | {"HF_MODULES_CACHE": str(scratch / "code"), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def save_own(folder, **settings):
    torch.manual_seed(0)
    model = own_model.OwnModel(own_model.OwnConfig(**settings))
    for tensor in model.parameters():
        tensor.data.normal_(std=0.3)
    code = {"AutoConfig": "own_model.OwnConfig", "AutoModelForCausalLM": "own_model.OwnModel"}
    model.config.auto_map = code
    model.save_pretrained(folder)
    shutil.copy(own_model.__file__, folder)
    return folder


def test_own_code_gives_a_file_that_fits_other_sizes_too(tmp_path):
    file = tmp_path / "own.json"
    first = save_own(tmp_path / "first")
    done = describe(first, "--trust-remote-code", "--out", file, scratch=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert json.loads(file.read_text())["keep_fp32_strict"] == ["router"]

    other = {"width": 20, "num_hidden_layers": 7, "every": 3, "num_experts": 6, "biased": True}
    folder = save_own(tmp_path / "other", **other, inner=14, vocab_size=33)
    assert facts_of(folder, "--model", file)["missing"] == []
    tagged = tag(shutil.copytree(folder, tmp_path / "tagged"))
    ours = our_holdings(tagged, 2, "--model", file)
    names = split_names(ours) - vocabulary_names(ours, 33)
    tokens = torch.tensor([[5, 17, 9]])
    narrowing = assert_ranks_add_up(own_model.OwnModel, folder, ours, names, lambda m: m(tokens))
    assert len(narrowing) == 5 + 2 * 6
    dealt = our_holdings(tagged, 2, "--model", file, "--expert-parallel")
    assert [own["blocks.2.experts.3.up_proj.weight"].all() for own in dealt] == [False, True]


@pytest.mark.long
def test_family_is_described_as_its_differences(folder, tmp_path):
    done = describe("olmoe", scratch=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["extends"] == "qwen3_moe"
    assert len(done.stdout.splitlines()) < 40
    (tmp_path / "olmoe.json").write_text(done.stdout)
    tiny_model("olmoe").save_pretrained(folder)
    ours = our_holdings(tag(folder), 2, "--model", tmp_path / "olmoe.json")
    assert split_names(ours) == split_names(our_holdings(folder))


@pytest.mark.long
def test_guessed_splits_are_warned_of(tmp_path):
    done = describe("stablelm", scratch=tmp_path)
    assert done.returncode == 0
    assert "no tp plan" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("has_code", [False, True])
def test_what_cannot_be_read_is_refused(has_code, tmp_path):
    model = save_own(tmp_path / "own") if has_code else Path("no_such_family")
    done = describe(model, scratch=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert str(model) in line
    assert "--trust-remote-code" in line
