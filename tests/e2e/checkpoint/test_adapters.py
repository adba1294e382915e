"""--adapter gives what peft's merge_and_unload gives, for adapters that peft saved."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tpload
from support.adapters import (
    factors,
    merged_by_peft,
    product_of,
    save_adapter,
    tensors_of,
    write_adapter,
)
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_safetensors
from support.models import Gpt2, Llama
from support.reference import slices
from support.resharding import kinds_and_tensors, read_hf, reshard, verify
from support.saved import read_ranks

peft = pytest.importorskip("peft", reason="peft is not installed")
transformers = pytest.importorskip("transformers")

LLAMA = Llama(heads=8, kv_heads=4, head_dim=8)
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 2, "architectures": None}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EVERYTHING = {
    "target_modules": r".*(_proj|embed_tokens|lm_head)",
    "r": 5,
    "lora_alpha": 7,
    "use_rslora": True,
    "rank_pattern": {"k_proj": 3, r"^model\.layers\.[1-9]\.mlp\.(up|down)_proj": 9, "proj": 1},
    "alpha_pattern": {"layers.0.self_attn.q_proj": 2.5, "q_proj": 11, "^lm_head": 3},
    "modules_to_save": ["post_attention_layernorm"],
}


class Base:
    """A model on disk. peft changes the one that it is given, so each use loads another."""

    def __init__(self, folder, config, kind=transformers.AutoModelForCausalLM, **changes):
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(**config | changes))
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.2)
        model.save_pretrained(folder)
        self.folder, self.kind = folder, kind

    def model(self, **options):
        return self.kind.from_pretrained(self.folder, **{"dtype": torch.float32} | options)

    def adapter(self, name="adapter", **settings):
        return save_adapter(self.model(), self.folder.with_name(name), **settings)

    def merged(self, *adapters, **options):
        return tensors_of(merged_by_peft(self.model(**options), *adapters))

    def assert_merges(self, *adapters, **options):
        """In fp32, in which a wrong scale or a second rounding cannot hide."""
        loaded = tpload.load(self.folder, adapters=adapters, device="cpu", dtype="fp32", **options)
        for name, tensor in self.merged(*adapters).items():
            assert_same_bits(loaded[name], tensor, name)
        return loaded


@pytest.fixture
def llama(folder):
    return Base(folder, LLAMA.hf_config())


@pytest.fixture
def tied(folder):
    return Base(folder, LLAMA.hf_config(), tie_word_embeddings=True)


def test_ranks_hold_their_slices_of_pefts_merge_rounded_once(llama, load, device):
    adapter = llama.adapter(**EVERYTHING)
    options = ["--adapter", adapter, "--tp", 2, "--dp", 2, "--exchange", "always", "--verify"]
    loaded = load(llama.folder, *options, ranks=4, device=device)
    assert_ranks_hold(loaded.ranks, slices(llama.merged(adapter), LLAMA, 2, 2, torch.bfloat16))
    assert loaded.report["warnings"] == []


def test_a_bf16_model_gets_the_bits_that_peft_gives_it(llama):
    adapter = llama.adapter(target_modules="all-linear", r=4, lora_alpha=7)
    expected = llama.merged(adapter, dtype=torch.bfloat16)
    assert_ranks_hold([dict(tpload.load(llama.folder, adapter=adapter, device="cpu"))], [expected])


def test_sums_that_round_do_not_depend_on_the_mesh_or_the_staging(llama, load):
    adapter = llama.adapter(is_exact=False, **EVERYTHING | {"r": 300})
    options = ["--adapter", adapter, "--dtype", "fp32"]
    [whole] = load(llama.folder, *options).ranks
    torch.testing.assert_close(whole, llama.merged(adapter), rtol=0, atol=2e-6)
    for tp, more in [(2, ["--staging", "1MiB", "--io", "direct"]), (4, ["--exchange", "never"])]:
        ranks = load(llama.folder, *options, *more, ranks=tp).ranks
        assert_ranks_hold(ranks, slices(whole, LLAMA, tp))


@pytest.mark.parametrize(
    ("stored", "wanted"), [("hf", "vllm"), ("hf", "meta"), ("meta", "hf"), ("megatron", "native")]
)
def test_a_layout_rearranges_the_merged_weights(folder, tmp_path, stored, wanted):
    base = Base(folder, LLAMA.hf_config(), attention_bias=True)
    adapter = base.adapter(target_modules=["q_proj", "up_proj", "o_proj"], bias="lora_only", r=300)
    merged_by_peft(base.model(), adapter).save_pretrained(tmp_path / "merged")
    source = reshard(folder, tmp_path / "source", "--layout", stored, "--tp", 2)
    # At this rank and staging, the factors are read in parts that end inside a head.
    options = ["--tp", 4, "--dtype", "fp32", "--staging", "1MiB", "--layout"]
    ours = reshard(source, tmp_path / "ours", "--adapter", adapter, *options, wanted)
    layout = stored if wanted == "native" else wanted
    pefts = reshard(tmp_path / "merged", tmp_path / "pefts", *options, layout)
    assert_ranks_hold(read_ranks(ours), read_ranks(pefts))


def test_conv1d_weights_lie_inputs_first_whatever_was_adapted_last(folder):
    base = Base(folder, Gpt2().hf_config(), tie_word_embeddings=False)
    mixed = base.adapter(target_modules=["c_attn", "c_proj", "wpe", "lm_head"], bias="all")
    assert not json.loads((mixed / "adapter_config.json").read_text())["fan_in_fan_out"]
    base.assert_merges(mixed)
    name = "transformer.h.0.attn.c_proj.weight"
    turned = tpload.load(folder, adapters=mixed, layout="vllm", device="cpu")[name]
    assert_same_bits(turned, base.merged(mixed)[name].T.contiguous(), name)


def test_lora_bias_is_scaled_and_added(folder):
    base = Base(folder, LLAMA.hf_config(), attention_bias=True)
    base.assert_merges(base.adapter(target_modules=["k_proj"], lora_bias=True, r=3))


def test_adapters_merge_in_order_from_either_kind_of_file(llama):
    first = llama.adapter("first", **EVERYTHING)
    old = {"safe_serialization": False}
    second = llama.adapter("second", target_modules=["q_proj"], seed=1, saving=old)
    assert (second / "adapter_model.bin").exists()
    llama.assert_merges(first, second)
    with pytest.warns(tpload.LoadWarning, match="replaces an earlier adapter's.*embed_tokens"):
        llama.assert_merges(first, llama.adapter("third", target_modules=["embed_tokens"], seed=2))


def test_a_model_needs_no_architecture(folder):
    config = {"model_type": "opt", "hidden_size": 16, "ffn_dim": 24, "num_attention_heads": 2}
    base = Base(folder, config, num_hidden_layers=1, vocab_size=30, word_embed_proj_dim=16)
    adapter = base.adapter(target_modules="all-linear", modules_to_save=["lm_head"])
    base.assert_merges(adapter, model="none")


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_change_to_one_of_a_tie_reaches_both_with_a_warning(tied, module):
    with pytest.warns(tpload.LoadWarning, match=f"changes tied weights.*{module}"):
        loaded = tied.assert_merges(tied.adapter(target_modules=[module]))
    assert loaded[HEAD].data_ptr() == loaded[EMBEDDING].data_ptr()


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_saved_module_leaves_its_tie(tied, tmp_path, module):
    saving = {"save_embedding_layers": module == "lm_head"}
    adapter = tied.adapter(target_modules=["v_proj"], modules_to_save=[module], saving=saving)
    out = reshard(tied.folder, tmp_path / "out", "--to", "hf", "--adapter", adapter)
    expected = tied.merged(adapter, dtype=torch.bfloat16)
    assert {EMBEDDING, HEAD} <= expected.keys()
    assert_ranks_hold([read_hf(out)], [expected])
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    model = tpload.from_pretrained(tied.folder, adapters=adapter)
    assert_ranks_hold([tensors_of(model)], [expected])
    assert model.config.tie_word_embeddings is False


def test_ensure_weight_tying_keeps_the_tie_and_changes_it_once(tied):
    tying = {"ensure_weight_tying": True}
    saved = tied.adapter("saved", target_modules=["v_proj"], modules_to_save=["lm_head"], **tying)
    loaded = tied.assert_merges(saved)
    assert loaded[HEAD].data_ptr() == loaded[EMBEDDING].data_ptr()
    # peft's own merge adds this change twice, so the model as trained is the reference.
    adapter = tied.adapter(target_modules=["embed_tokens"], **tying)
    model = tpload.from_pretrained(tied.folder, adapters=adapter, dtype=torch.float32)
    trained, tokens = peft.PeftModel.from_pretrained(tied.model(), adapter), torch.arange(9)[None]
    torch.testing.assert_close(model(tokens).logits, trained(tokens).logits)


def test_an_adapter_brings_the_head_that_its_base_lacks(llama):
    llama.kind = transformers.AutoModelForSequenceClassification
    adapter = llama.adapter(task_type="SEQ_CLS", target_modules=["q_proj"])
    assert "score.weight" in llama.assert_merges(adapter)


def test_names_that_transformers_has_only_in_memory_are_found(folder):
    base = Base(folder, LLAMA.hf_config() | MIXTRAL)
    adapter = base.adapter(target_modules=["q_proj"], modules_to_save=["experts"])
    assert any("gate_up_proj" in name for name in load_file(adapter / "adapter_model.safetensors"))
    model = tpload.from_pretrained(folder, adapters=adapter, dtype=torch.float32)
    assert_ranks_hold([tensors_of(model)], [base.merged(adapter)])


def test_experts_that_were_adapted_one_by_one_are_stacked(folder, tmp_path):
    """As peft saved them while transformers still had a module for each."""
    base = Base(folder, LLAMA.hf_config() | MIXTRAL)
    stored, lora = read_hf(folder), {}
    for leaf in ["0.w3", "1.w1", "1.w2"]:
        module = f"model.layers.0.block_sparse_moe.experts.{leaf}"
        lora |= factors(module, stored[f"{module}.weight"].shape)
        stored[f"{module}.weight"] = stored[f"{module}.weight"] + product_of(lora, module)
    adapter = write_adapter(tmp_path / "adapter", lora)
    model = tpload.from_pretrained(folder, adapters=adapter, dtype=torch.float32)
    write_safetensors(folder, stored)
    assert_ranks_hold([tensors_of(model)], [tensors_of(base.model())])


def test_load_into_a_job_file_and_verify_take_adapters(llama, tmp_path, load):
    adapter = llama.adapter(**EVERYTHING)
    expected, model = llama.merged(adapter), llama.model()
    tpload.load_into(model, llama.folder, adapters=[adapter])
    assert_ranks_hold([tensors_of(model)], [expected])
    (job := tmp_path / "job.json").write_text(json.dumps({"adapter": [str(adapter)], "pp": 2}))
    staged = load(llama.folder, "--config", job, ranks=2)
    rounded = {name: tensor.bfloat16() for name, tensor in expected.items()}
    assert_ranks_hold([staged.ranks[0] | staged.ranks[1]], [rounded])
    assert verify(llama.folder, staged.folder, "--adapter", adapter)["ok"]
    assert ("values", HEAD) in kinds_and_tensors(verify(llama.folder, staged.folder)["errors"])
