"""Published BERT, ViT and T5 models, against transformers' forward pass."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.bits import assert_ranks_hold
from support.command import WARNING
from support.families import Saved
from support.parallel_forward import assert_ranks_compute_the_model

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("model_id", "class_name"),
    [
        ("google-bert/bert-base-uncased", "BertForPreTraining"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
        ("google/flan-t5-base", "T5ForConditionalGeneration"),
    ],
)
def test_loads_at_tp_2(load, model_id, class_name):
    import huggingface_hub
    import transformers

    try:
        files = [
            huggingface_hub.hf_hub_download(model_id, name)
            for name in ("config.json", "model.safetensors")
        ]
    except OSError as error:
        pytest.skip(f"cannot download {model_id}: {type(error).__name__}")
    folder = Path(files[1]).parent
    module = getattr(transformers, class_name).from_pretrained(folder, attn_implementation="eager")
    saved = Saved(module, folder, load_file(files[1]))
    loaded = load(folder, ranks=2)
    assert WARNING not in loaded.outcome.stderr
    assert_ranks_compute_the_model(saved, loaded.ranks)
    assert_ranks_hold(load(loaded.folder).ranks, [saved.tensors])
