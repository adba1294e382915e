"""Published models by their names on the Hub, against transformers."""

import os
from pathlib import Path

import pytest
import torch
import transformers

import tpload
from support.same_model import assert_same_model

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::tpload.LoadWarning")]

TOKENS = {"input_ids": torch.tensor([[464, 3290, 318, 257]])}
INPUTS = {
    "openai-community/gpt2": lambda: TOKENS,
    "google-t5/t5-small": lambda: TOKENS,
    "openai/whisper-tiny": lambda: {"input_features": torch.randn(1, 80, 3000)},
    "facebook/dinov2-small": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: TOKENS,
}


@torch.no_grad()
def output_of(model, inputs):
    if not model.can_generate():
        return model(**inputs).last_hidden_state
    return model.generate(**inputs, max_new_tokens=5, do_sample=False)


@pytest.mark.parametrize("name", INPUTS)
def test_gives_transformers_outputs(name):
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        expected = getattr(transformers, config.architectures[0]).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")
    model = tpload.from_pretrained(name, revision="main")
    assert_same_model(model, expected)
    inputs = INPUTS[name]()
    torch.testing.assert_close(output_of(model, inputs), output_of(expected, inputs))


def test_the_wheel_does_so_under_each_torch(installed):
    """It runs the test above with that environment's tpload, torch and transformers."""
    installed.run(*installed.pip("install", "pytest"))
    where = installed.run(installed.python, "-c", "import tpload; print(tpload.__file__)")
    assert Path(where.strip()).is_relative_to(installed.packages)
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    test = f"{__file__}::{test_gives_transformers_outputs.__name__}"
    said = installed.run(installed.python, "-m", "pytest", "--long", test, **hub)
    if "cannot download" in said:
        pytest.skip("cannot download the models")
    assert f"{len(INPUTS)} passed" in said
