"""Published models, against plain torch slicing."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from support.bits import assert_ranks_hold
from support.reference import slices
from support.resharding import reshard

pytestmark = pytest.mark.long


def download(model_id):
    import huggingface_hub

    try:
        for name in ["config.json", "model.safetensors"]:
            path = Path(huggingface_hub.hf_hub_download(model_id, name))
    except OSError as error:
        pytest.skip(f"cannot download {model_id}: {type(error).__name__}")
    return path.parent, json.loads((path.parent / "config.json").read_text()), load_file(path)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_gpt2(load, ranks):
    folder, config, stored = download("openai-community/gpt2")
    weights = {name: t for name, t in stored.items() if not re.search(r"\.attn\.bias$", name)}
    model = SimpleNamespace(heads=config["n_head"], kv_heads=config["n_head"])
    assert_ranks_hold(load(folder, ranks=ranks).ranks, slices(weights, model, ranks))


def test_smollm2(load):
    folder, config, weights = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    model = SimpleNamespace(heads=heads, kv_heads=kv_heads)
    assert_ranks_hold(load(folder, ranks=3).ranks, slices(weights, model, 3))


def test_smollm2_saved_unevenly_on_2_ranks_is_exchanged_among_3(load, tmp_path, device):
    folder, config, weights = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    saved = reshard(folder, tmp_path / "tp2", "--tp", 2, "--uneven")
    loaded = load(saved, "--exchange", "always", "--verify", ranks=3, device=device)
    assert loaded.report["transport"] == device.transport
    model = SimpleNamespace(
        heads=config["num_attention_heads"], kv_heads=config["num_key_value_heads"]
    )
    assert_ranks_hold(loaded.ranks, slices(weights, model, 3))
