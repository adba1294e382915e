"""Hugging Face folders of Llama and GPT-2, and the ways to name them."""

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import WARNING
from support.models import Gpt2, Llama
from support.reference import slices


@pytest.mark.parametrize("files", [1, 3])
def test_one_file_or_an_index_splits_to_four(load, folder, device, files):
    model = Llama()
    write_hf(folder, model, files)
    loaded = load(folder, ranks=4, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 4))


@pytest.mark.parametrize(
    ("files", "name"), [(1, "model.safetensors"), (3, "model.safetensors.index.json"), (3, "")]
)
def test_path_may_be_a_file_an_index_or_end_in_a_slash(load, tmp_path, files, name):
    model = Llama()
    folder = write_hf(tmp_path / "mes modèles", model, files)
    loaded = load(f"{folder}/{name}", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 2))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_gpt2_splits_and_drops_its_masks(load, folder, prefix, ranks):
    model = Gpt2(prefix=prefix)
    masks = {f"{prefix}h.{n}.attn.bias": torch.ones(1, 1, 16, 16).tril() for n in range(2)}
    write_safetensors(folder, model.hf_tensors() | masks, model.hf_config())
    assert_ranks_hold(load(folder, ranks=ranks).ranks, slices(model.hf_tensors(), model, ranks))


def test_gpt2_is_exchanged_and_cast(load, folder, device):
    model = Gpt2()
    write_hf(folder, model)
    loaded = load(folder, "--exchange", "always", "--dtype", "fp16", ranks=3, device=device)
    assert_ranks_hold(loaded.ranks, slices(model.hf_tensors(), model, 3, dtype=torch.float16))


def test_absent_tensor_is_one_warning(load, folder):
    model = Llama()
    tensors = model.hf_tensors()
    del tensors["model.norm.weight"]
    loaded = load(write_safetensors(folder, tensors, model.hf_config()), ranks=2)
    assert_ranks_hold(loaded.ranks, slices(tensors, model, 2))
    assert loaded.outcome.stderr.count(WARNING) == 1
    assert "model.norm.weight" in loaded.outcome.stderr


@pytest.mark.parametrize("config", [None, {"model_type": "unheard_of"}], ids=["none", "unknown"])
@pytest.mark.parametrize("dp", [1, 2])
def test_unknown_architecture_loads_whole(load, folder, config, dp):
    tensors = Llama().hf_tensors()
    write_safetensors(folder, tensors, config)
    assert_ranks_hold(load(folder, "--dp", dp, ranks=dp).ranks, [tensors] * dp)


def test_folders_saved_by_transformers(load, tmp_path):
    import transformers  # Slow to import, so one test covers both models.

    for model, files in [(Llama(tied=True), "100KB"), (Gpt2(), "1GB")]:
        settings = model.hf_config()
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config)
        tensors = {name: weight.data.normal_() for name, weight in module.named_parameters()}
        folder = tmp_path / config.model_type
        module.save_pretrained(folder, max_shard_size=files)
        assert_ranks_hold(load(folder, ranks=3).ranks, slices(tensors, model, 3))
