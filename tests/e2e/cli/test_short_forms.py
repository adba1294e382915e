"""Options as people type them, and advice that they can follow."""

import json

import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.models import Llama
from support.reference import slices

MODEL = Llama(layers=4)


def plan_of(checkpoint, *options):
    return json.loads(run("plan", checkpoint, "--json", *options).succeeded().stdout)


def test_one_budget_stands_for_every_stage(folder):
    options = [write_hf(folder, MODEL), "--pp", 3, "--device-map", "sequential", "--max-memory"]
    size = sum(tensor.nbytes for tensor in MODEL.hf_tensors().values()) // 2
    assert plan_of(*options, size) == plan_of(*options, f"0={size},1={size},2={size}")
    assert plan_of(*options, f"1GB,0={size}") == plan_of(*options, f"0={size},1=1GB,2=1GB")
    run("plan", *options, size // 2).failed(2, "does not fit")


def test_a_built_in_architecture_is_named_and_a_saved_folder_keeps_it(load, folder, tmp_path):
    write_safetensors(folder, MODEL.hf_tensors(), MODEL.hf_config() | {"model_type": "own"})
    run("reshard", folder, tmp_path / "split", "--tp", 2, "--model", "llama").succeeded()
    assert_ranks_hold(load(tmp_path / "split", ranks=3).ranks, slices(MODEL.hf_tensors(), MODEL, 3))
    run("plan", folder, "--model", "Deepseek-v3").failed(2, "did you mean 'deepseek_v3'")


def test_a_name_in_capitals_suggests_the_right_one(folder):
    run("plan", write_hf(folder, MODEL), "--keep-fp32", "NORM").failed(2, "did you mean 'norm'?")


def test_advice_for_671b_is_whole_nodes_with_tp_first(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "deepseek_v3", "dtype": "bfloat16"}))
    advice = "3 nodes of 8 GPUs as --tp 8 --pp 3 with --device-map auto"
    run("plan", config, "--max-memory", "80GB").failed(2, advice)
    plan_of(config, "--max-memory", "80GB", "--tp", 8, "--pp", 3, "--device-map", "auto")
    run("plan", config, "--tp", 3).failed(2, "64, 128")


def test_auto_leaves_what_an_unknown_model_stores_wider_than_the_rest(load, folder, tmp_path):
    stored = {"mixer.weight": torch.randn(9, 9).bfloat16(), "mixer.A_log": torch.randn(9)}
    config = {"model_type": "unknown", "dtype": "bfloat16"}
    narrow = {name: tensor.bfloat16() for name, tensor in stored.items()}
    assert_ranks_hold(load(write_safetensors(folder, stored, config)).ranks, [stored])
    assert_ranks_hold(load(folder, "--dtype", "bf16").ranks, [narrow])
    all_wide = {name: tensor.float() for name, tensor in stored.items()}
    assert_ranks_hold(load(write_safetensors(tmp_path / "wide", all_wide, config)).ranks, [narrow])
