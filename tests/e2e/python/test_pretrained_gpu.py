"""from_pretrained on a real GPU, against transformers."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import tpload
from support import devices
from support.inference import mixtral_config, write_fp8_model, write_model
from support.same_model import assert_same_model
from support.tiny_families import logits_of, tiny_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU on this machine"),
]
SPREAD = {
    "model.embed_tokens": 0,
    "model.rotary_emb": 0,
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.norm": 0,
    "lm_head": 0,
}


@pytest.mark.parametrize("device_map", ["cuda", "auto", SPREAD], ids=["cuda", "auto", "spread"])
def test_device_maps(folder, tmp_path, device_map):
    devices.card()
    write_model(folder, mixtral_config(tie_word_embeddings=True))
    keywords = {"device_map": device_map, "dtype": torch.bfloat16}
    expected = AutoModelForCausalLM.from_pretrained(folder, offload_folder=tmp_path, **keywords)
    model = tpload.from_pretrained(folder, offload_folder=tmp_path / "ours", **keywords)
    assert model.lm_head.weight.is_cuda
    assert_same_model(model, expected)
    torch.testing.assert_close(logits_of(model), logits_of(expected))


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_vl_moe", "ernie4_5_vl_moe"])
def test_conversions(folder, family):
    saved = tiny_model(family)
    saved.save_pretrained(folder)
    keywords = {"device_map": "cuda", "dtype": torch.float16}
    expected = type(saved).from_pretrained(folder, **keywords)
    assert_same_model(tpload.from_pretrained(folder, verify=True, **keywords), expected)


@pytest.mark.filterwarnings("ignore:transformers' own code")
@pytest.mark.parametrize("dequantize", [False, True])
def test_block_fp8(folder, dequantize):
    if not dequantize:
        devices.card()
    write_fp8_model(folder, mixtral_config())
    keywords = {"device_map": "cuda"}
    if dequantize:
        keywords["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(folder, **keywords)
    assert_same_model(tpload.from_pretrained(folder, **keywords), expected)


def test_tp_2_over_nccl(folder):
    write_model(folder, mixtral_config())
    device = devices.card()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "support.pretrained_rank", folder],
            cwd=Path(__file__).parents[1],
            env=os.environ
            | device.rank_environment(rank, 2)
            | meeting
            | {"RANK": str(rank), "LOCAL_RANK": str(rank % device.real_gpus), "WORLD_SIZE": "2"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
