"""load_into on transformers models, against from_pretrained."""

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tpload
from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.inference import (
    build,
    build_on_meta,
    download,
    gpt2_config,
    greedy_logits,
    llama_config,
    t5_config,
    write_model,
)
from support.same_model import ties_of

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 40,
}
CONFIGS = {
    "llama": llama_config(),
    "tied llama": llama_config(tie_word_embeddings=True),
    "gpt2": gpt2_config(),
    "t5": t5_config(),
    "stacked experts": transformers.MixtralConfig(**SMALL, num_local_experts=4),
    "scaled embedding": transformers.Gemma3TextConfig(**SMALL, head_dim=4),
}


def all_tensors(model):
    return model.state_dict() | dict(model.named_buffers())


def assert_same_model(model, expected):
    assert_ranks_hold([all_tensors(model)], [all_tensors(expected)])
    assert ties_of(model) == ties_of(expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_meta_model_becomes_the_saved_one(folder, name):
    expected = write_model(folder, CONFIGS[name])
    model = build_on_meta(CONFIGS[name])
    random_state = torch.get_rng_state()
    tpload.load_into(model, folder, device="cpu")
    assert_same_model(model, expected)
    assert torch.equal(greedy_logits(model), greedy_logits(expected))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_needs_no_architecture_and_leaves_the_defaults(folder):
    expected = write_model(folder, CONFIGS["tied llama"])
    with accelerate.init_empty_weights():
        model = build(CONFIGS["tied llama"])
    with torch.device("meta"):
        tpload.load_into(model, folder, model="none", device="cpu")
        assert torch.empty(1).is_meta
    assert (torch.get_default_dtype(), torch.get_default_device().type) == (torch.float32, "cpu")
    assert_same_model(model, expected)


@pytest.mark.parametrize("architecture", [None, "none"])
def test_the_base_prefix_may_be_absent(folder, tmp_path, architecture):
    expected = write_model(tmp_path / "whole", gpt2_config())
    expected.transformer.save_pretrained(folder)
    model = build_on_meta(gpt2_config())
    tpload.load_into(model, folder, model=architecture, device="cpu")
    assert_same_model(model, expected)


@pytest.mark.parametrize("architecture", [None, "none"])
@pytest.mark.parametrize("built_in", [torch.float16, torch.float32], ids=str)
def test_protected_modules_stay_in_fp32(folder, architecture, built_in):
    expected = type(write_model(folder, t5_config())).from_pretrained(folder, dtype=torch.float16)
    assert expected.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    model = build_on_meta(t5_config(), dtype=built_in)
    dtype = None if built_in == torch.float16 else torch.float16
    tpload.load_into(model, folder, dtype=dtype, model=architecture, device="cpu")
    assert_same_model(model, expected)


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}], ids=["plain", "mapped"])
@pytest.mark.parametrize("architecture", [None, "none"])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype_of": {"wo": torch.float16}}, torch.float16),
        ({"keep_stored": ["wo"]}, torch.float16),
    ],
    ids=["the model's list", "dtype_of", "keep_stored"],
)
def test_dtype_options_come_before_a_models_lists(folder, options, dtype, architecture, device_map):
    write_model(folder, t5_config()).half().save_pretrained(folder)
    model = build_on_meta(t5_config(), dtype=torch.float16)
    given = options | {"model": architecture, "device_map": device_map, "device": "cpu"}
    tpload.load_into(model, folder, **given)
    stored = load_file(folder / "model.safetensors")
    expected = {name: t.to(dtype) if ".wo." in name else t for name, t in stored.items()}
    assert_ranks_hold([{name: model.state_dict()[name] for name in stored}], [expected])


@pytest.mark.parametrize("change", [0, 1], ids=["equal", "different"])
def test_a_tie_holds_unless_its_members_differ(folder, change):
    config = CONFIGS["tied llama"]
    write_model(folder, config)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"] + change
    write_safetensors(folder / "twice", stored, config.to_dict())
    model = build_on_meta(config)
    tpload.load_into(model, folder / "twice", device="cpu")
    assert_ranks_hold([model.state_dict()], [stored])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (change == 0)


def test_a_buffer_that_cannot_be_rebuilt_is_named(folder):
    write_model(folder, llama_config())
    model = build_on_meta(llama_config())
    model.model.norm.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"again: model\.norm\.table;"):
        tpload.load_into(model, folder)
    assert all(tensor.is_meta for tensor in all_tensors(model).values())


def dispatched(config, folder, offload_dir, budget):
    model = build_on_meta(config)
    filled = tpload.load_into(
        model, folder, device_map="auto", max_memory={"cpu": budget}, offload_dir=offload_dir
    )
    assert set(filled.device_map.values()) == {"cpu", "disk"}
    assert any(parameter.is_meta for parameter in model.parameters())
    return accelerate.dispatch_model(model, filled.device_map, offload_dir=offload_dir)


@pytest.mark.parametrize("name", ["t5", "tied llama", "gpt2"])
def test_accelerate_dispatches_over_cpu_and_disk(folder, tmp_path, name):
    expected = write_model(folder, CONFIGS[name])
    budget = expected.get_memory_footprint() * 9 // 10
    model = dispatched(CONFIGS[name], folder, tmp_path / "offload", budget)
    torch.testing.assert_close(greedy_logits(model), greedy_logits(expected))


@pytest.mark.long
def test_flan_t5_generates_from_cpu_and_disk(tmp_path):
    folder = download("google/flan-t5-small")
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model = dispatched(transformers.AutoConfig.from_pretrained(folder), folder, tmp_path, "200MiB")
    prompt = [13959, 1566, 12, 2968, 10, 571, 625, 33, 25, 58, 1]
    logits, wanted = greedy_logits(model, prompt), greedy_logits(expected, prompt)
    assert torch.equal(logits.argmax(-1), wanted.argmax(-1))
    torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-3)
