"""The encoders beside BERT, ViT and CLIP, with each of their heads, against transformers."""

import shutil

import pytest
import torch
import transformers

from support.inspection import facts_of
from support.outside_splits import assert_ranks_add_up, split_names, vocabulary_names
from support.planning import plan
from support.shards import our_holdings, tag

SIZES = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
TEXT = SIZES | {"intermediate_size": 20, "vocab_size": 51, "pad_token_id": 1}
VISION = SIZES | {"image_size": 12, "patch_size": 4}
RELATIVE = {
    "relative_attention": True,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "conv_kernel_size": 3,
    "pooler_hidden_size": 48,
}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
TEXT_HEADS = (
    "ForMaskedLM",
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
)
ENCODERS = {
    "roberta": ("Roberta", TEXT, TEXT_HEADS),
    "xlm-roberta": ("XLMRoberta", TEXT, TEXT_HEADS),
    "camembert": ("Camembert", TEXT, TEXT_HEADS),
    "mpnet": ("MPNet", TEXT, TEXT_HEADS),
    "electra": ("Electra", TEXT | {"embedding_size": 16}, (*TEXT_HEADS, "ForPreTraining")),
    "distilbert": ("DistilBert", TEXT | {"hidden_dim": 20}, TEXT_HEADS),
    "modernbert": ("ModernBert", TEXT, TEXT_HEADS),
    "modernbert-biased": ("ModernBert", TEXT | BIASED, TEXT_HEADS[:1]),
    "deberta-v2": ("DebertaV2", TEXT | {"pooler_hidden_size": 48}, TEXT_HEADS),
    "deberta-v2-relative": ("DebertaV2", TEXT | RELATIVE, TEXT_HEADS[:1]),
    "dinov2": ("Dinov2", VISION, ("Model", "ForImageClassification")),
    "dinov2-gated": ("Dinov2", VISION | {"use_swiglu_ffn": True}, ("Model",)),
}
QUICK = {("roberta", "ForMaskedLM"), ("modernbert", "ForMaskedLM")}


def forward(model):
    if model.main_input_name == "pixel_values":
        return model(torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)))
    return model(torch.tensor([[5, 17, 9, 33, 8]]))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        pytest.param(name, head, marks=() if (name, head) in QUICK else pytest.mark.long)
        for name, (_, _, heads) in ENCODERS.items()
        for head in heads
    ],
)
def test_ranks_add_up_and_merge(name, head, folder, tmp_path):
    stem, settings, _ = ENCODERS[name]
    model_class = getattr(transformers, stem + head)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    for tensor in model.parameters():
        tensor.data.normal_(std=0.3)
    model.save_pretrained(folder)
    found = facts_of(folder)
    assert found["missing"] == found["skipped"] == []
    ours = our_holdings(tag(shutil.copytree(folder, tmp_path / "tagged")))
    names = split_names(ours) - vocabulary_names(ours, TEXT["vocab_size"])
    assert len(assert_ranks_add_up(model_class, folder, ours, names, forward)) == 2 * 2


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in ENCODERS if name in transformers.CONFIG_MAPPING])
def test_absent_config_keys_default_as_in_transformers(name, folder):
    model_class = getattr(transformers, ENCODERS[name][0] + "Model")
    with torch.device("meta"):
        state = model_class(model_class.config_class()).state_dict()
    folder.mkdir()
    (folder / "config.json").write_text(f'{{"model_type": "{name}"}}')
    values = sum(each.numel() for name, each in state.items() if not name.startswith("pooler."))
    assert plan(folder)["ranks"][0]["bytes_read"] == 4 * values
