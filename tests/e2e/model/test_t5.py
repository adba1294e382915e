"""T5 has the dtypes and the bits that transformers gives it."""

from pathlib import Path

import pytest
import torch

from support.bits import assert_ranks_hold
from support.transformers_models import build, t5_slices


def assert_loads_as_in_transformers(load, folder, dtype):
    from transformers import T5ForConditionalGeneration

    reference = T5ForConditionalGeneration.from_pretrained(folder, dtype=dtype).state_dict()
    kept = {name for name, tensor in reference.items() if tensor.dtype != dtype}
    assert kept == {name for name in reference if ".wo." in name and dtype == torch.float16}
    for tp in [1, 2]:
        loaded = load(folder, "--dtype", dtype, ranks=tp)
        assert "warning" not in loaded.outcome.stderr
        held = loaded.ranks[0]
        # A tie is saved once, under the embedding's name.
        for name in reference.keys() - held.keys():
            assert reference[name].data_ptr() == reference["shared.weight"].data_ptr(), name
        assert_ranks_hold(loaded.ranks, t5_slices({name: reference[name] for name in held}, tp))


@pytest.mark.parametrize(
    ("name", "dtype"), [("t5", torch.float16), ("t5-gated", torch.float16), ("t5", torch.bfloat16)]
)
def test_small_t5(load, folder, name, dtype):
    build(name).save_pretrained(folder)
    assert_loads_as_in_transformers(load, folder, dtype)


@pytest.mark.long
@pytest.mark.parametrize("model_id", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_t5_in_fp16(load, model_id):
    import huggingface_hub

    try:
        files = [
            huggingface_hub.hf_hub_download(model_id, name)
            for name in ["config.json", "model.safetensors"]
        ]
    except OSError as error:
        pytest.skip(f"cannot download {model_id}: {type(error).__name__}")
    assert_loads_as_in_transformers(load, Path(files[0]).parent, torch.float16)
