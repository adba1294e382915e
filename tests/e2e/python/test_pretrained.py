"""from_pretrained's keywords, formats and refusals. test_families.py has the models."""

import json
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.distributed import DistributedConfig

import tpload
from support.bits import assert_same_bits, byte_count
from support.checkpoints import write_safetensors
from support.gloo import on_gloo_ranks
from support.inference import (
    build,
    build_on_meta,
    greedy_logits,
    llama_config,
    mixtral_config,
    write_as_meta,
    write_fp8_model,
    write_model,
)
from support.megatron import llama_args, write_megatron
from support.models import Llama
from support.resharding import data_ranges, flip_bit, reshard
from support.same_model import assert_same_model, assert_same_tensors
from support.tiny_families import logits_of

pytestmark = pytest.mark.filterwarnings("error::tpload.LoadWarning")
ON_HOST_RANKS = pytest.mark.skipif(
    torch.cuda.is_available(), reason="transformers would put these ranks on GPUs"
)
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
NORM = "model.norm.weight"


@pytest.fixture
def llama(folder):
    write_model(folder, llama_config())
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def mixtral(folder):
    write_model(folder, mixtral_config())
    return AutoModelForCausalLM.from_pretrained(folder)


def change_stored(folder, changes):
    """None removes a tensor."""
    stored = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("model_class", [None, AutoModelForCausalLM], ids=["unnamed", "auto"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"dtype": "auto"},
        {"torch_dtype": torch.float16, "device_map": "cpu"},
        {"attn_implementation": "eager", "rms_norm_eps": 0.5, "eos_token_id": 7},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
        {"config": llama_config(rms_norm_eps=0.25), "use_safetensors": True},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_keywords_mean_what_they_do_in_transformers(folder, llama, keywords, model_class):
    transformers.GenerationConfig(do_sample=True, top_k=3).save_pretrained(folder)
    expected = (model_class or type(llama)).from_pretrained(folder, **keywords)
    model = tpload.from_pretrained(folder, model_class=model_class, **keywords)
    assert_same_model(model, expected)
    assert model.config._attn_implementation == expected.config._attn_implementation
    assert model.name_or_path == expected.name_or_path
    assert torch.get_default_dtype() == torch.float32


def test_a_variant_in_a_subfolder(tmp_path, llama):
    llama.save_pretrained(tmp_path / "inner")
    llama.half().save_pretrained(tmp_path / "inner", variant="half", max_shard_size="40KB")
    keywords = {"subfolder": "inner", "variant": "half", "dtype": torch.float32}
    expected = type(llama).from_pretrained(tmp_path, **keywords)
    assert_same_model(tpload.from_pretrained(tmp_path, **keywords), expected)


def test_without_a_dtype_in_the_config_the_weights_tell(folder, llama):
    llama.half().save_pretrained(folder)
    change_config(folder, dtype=None, architectures=None)
    assert_same_model(tpload.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder))


def test_our_options_apply_too(folder, mixtral):
    model = tpload.from_pretrained(folder, dtype="bf16", keep_fp32="down_proj", verify=True)
    for name, tensor in mixtral.state_dict().items():
        wanted = tensor if "down_proj" in name else tensor.bfloat16()
        assert_same_bits(model.state_dict()[name], wanted, name)
    assert "verify" in model.tpload_report["phases"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"gguf_file": "model.gguf"},
        {"state_dict": {}},
        {"adapter_name": "mine"},
        {"layout": "vllm"},
        {"uneven": True},
        {"hidden_sise": 3},
        {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)},
        {"device_map": "meta"},
        {"device_map": {"": "disk"}},
        {"device": "cpu", "device_map": "cpu"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, llama, keywords):
    with pytest.raises((TypeError, tpload.RequestError), match=next(iter(keywords))):
        tpload.from_pretrained(folder, **keywords)


def test_a_model_saves_as_it_was_stored(folder, mixtral, tmp_path):
    tpload.from_pretrained(folder).save_pretrained(tmp_path / "again")
    again, stored = (load_file(each / "model.safetensors") for each in (tmp_path / "again", folder))
    torch.testing.assert_close(again, stored, rtol=0, atol=0)


def test_remote_code_runs_only_if_trusted(folder, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    change_config(folder, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    with pytest.raises(tpload.RequestError, match=r"Own.*trust_remote_code"):
        tpload.from_pretrained(folder)
    model = tpload.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert_same_tensors(model, llama)


def test_a_classes_own_from_pretrained_runs_and_sees_the_folder(folder, llama):
    class Own(type(llama)):
        @classmethod
        def from_pretrained(cls, path, **keywords):
            model = super().from_pretrained(path, **keywords)
            model.seen = (path, model.generation_config.max_new_tokens)
            return model

    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    model = tpload.from_pretrained(folder, model_class=Own)
    assert (type(model), model.seen) == (Own, (str(folder), 3))
    assert_same_tensors(model, llama)


def test_a_missing_tensor_is_refused_unless_that_is_allowed(folder, llama):
    change_stored(folder, {NORM: None})
    with pytest.raises(tpload.RequestError, match=f"lacks {NORM};"):
        tpload.from_pretrained(folder)
    with pytest.warns(tpload.LoadWarning, match=f"newly initialised: {NORM}"):
        model = tpload.from_pretrained(folder, strict=False)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(folder))


def test_a_missing_expert_is_refused(folder, mixtral):
    change_stored(folder, {EXPERT: None})
    with pytest.raises(tpload.RequestError, match="gate_up_proj"):
        tpload.from_pretrained(folder, strict=False)


def test_another_head_is_new_and_both_are_named(folder, llama):
    keywords = {"num_labels": 3, "output_loading_info": True}
    torch.manual_seed(0)
    expected, told = AutoModelForSequenceClassification.from_pretrained(folder, **keywords)
    torch.manual_seed(0)
    with pytest.warns(tpload.LoadWarning) as caught:
        model, info = tpload.from_pretrained(
            folder, model_class=AutoModelForSequenceClassification, **keywords
        )
    assert_same_model(model, expected)
    assert info == told
    assert [str(each.message).split()[-1] for each in caught] == ["lm_head.weight", "score.weight"]
    assert {each.filename for each in caught} == {__file__}


def test_mismatched_sizes_are_refused_unless_ignored(folder, llama):
    with pytest.raises(tpload.RequestError, match=r"'lm_head.weight' is \[60, 48\]"):
        tpload.from_pretrained(folder, vocab_size=60)
    keywords = {"vocab_size": 60, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)
    expected = type(llama).from_pretrained(folder, **keywords)
    torch.manual_seed(0)
    with pytest.warns(tpload.LoadWarning, match="newly initialised.*lm_head"):
        assert_same_model(tpload.from_pretrained(folder, **keywords), expected)


@pytest.mark.parametrize("change", [0, 1], ids=["equal", "different"])
def test_a_tie_that_is_stored_twice(folder, change):
    embedding = write_model(folder, llama_config(tie_word_embeddings=True)).lm_head.weight
    change_stored(folder, {"lm_head.weight": embedding.detach() + change})
    assert_same_model(tpload.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder))


def test_key_mapping(folder, llama):
    change_stored(folder, {NORM: None, "last": llama.model.norm.weight.detach()})
    assert_same_tensors(tpload.from_pretrained(folder, key_mapping={"^last": NORM}), llama)


def test_an_overlay_reaches_into_a_stack(folder, mixtral, tmp_path):
    changes = {EXPERT: load_file(folder / "model.safetensors")[EXPERT].half() + 1}
    model = tpload.from_pretrained(folder, overlay=write_safetensors(tmp_path / "top", changes))
    change_stored(folder, changes)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(folder))


def test_an_adapter_is_never_dropped(folder, llama, tmp_path):
    lora = {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 48)}
    adapter = write_safetensors(tmp_path / "adapter", lora)
    with pytest.raises(tpload.RequestError, match=r"no place for an overlay's.*lora_A"):
        tpload.from_pretrained(folder, overlay=adapter, strict=False)
    with pytest.raises(tpload.RequestError, match=r"no place for an overlay's.*lora_A"):
        tpload.load_into(llama, folder, overlay=adapter, strict=False)
    save_file(lora, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(tpload.RequestError, match="holds an adapter"):
        tpload.from_pretrained(folder)
    with pytest.warns(tpload.LoadWarning, match="adapter.*is not applied"):
        tpload.load_into(llama, folder)


def test_load_into_neither_suggests_nor_hides_a_hollow_model(folder, llama):
    change_stored(folder, {NORM: None})
    model = build_on_meta(llama.config)
    with pytest.raises(tpload.RequestError, match=NORM) as refusal:
        tpload.load_into(model, folder)
    assert "strict=False" not in str(refusal.value)
    with pytest.warns(tpload.LoadWarning) as caught:
        tpload.load_into(model, folder, strict=False, device="cpu")
    assert [each for each in caught if "meta device" in str(each.message) and NORM in str(each)]
    with pytest.raises(tpload.RequestError, match="strict=False"):
        tpload.load_into(llama, folder)


def test_verify_finds_damage_in_one_expert(folder, mixtral, tmp_path):
    saved = reshard(folder, tmp_path / "saved", "--tp", 2)
    assert_same_tensors(tpload.from_pretrained(saved, verify=True), mixtral)
    file = min(saved.glob("*.safetensors"))
    flip_bit(file, data_ranges(file)[EXPERT][0])
    with pytest.raises(tpload.Error, match=f"{EXPERT}' does not have its recorded digest"):
        tpload.from_pretrained(saved, verify=True)


def test_from_metas_shards(llama, tmp_path):
    write_as_meta(tmp_path / "meta", llama, 2)
    model = tpload.from_pretrained(tmp_path / "meta")
    assert_same_tensors(model, llama)
    torch.testing.assert_close(greedy_logits(model), greedy_logits(llama))


def test_renaming_keeps_metas_row_order_and_a_diff(llama, tmp_path):
    write_as_meta(tmp_path / "meta", llama, 2)
    (tmp_path / "diff").mkdir()
    for i in range(2):
        shard = torch.load(tmp_path / "meta" / f"consolidated.0{i}.pth")
        torch.save({"model": shard}, tmp_path / "diff" / f"consolidated.0{i}-of-02.model-diff.pth")
    for overlay, factor in [(None, 1), (tmp_path / "diff", 2)]:
        with pytest.warns(tpload.LoadWarning, match="not loaded: lm_head"):
            model = tpload.from_pretrained(
                tmp_path / "meta", model_class=transformers.AutoModel, overlay=overlay
            )
        for name, tensor in llama.model.state_dict().items():
            assert_same_bits(model.state_dict()[name], tensor * factor, name)


def test_from_a_megatron_run(folder):
    sizes = Llama(heads=8, kv_heads=4, layers=4)
    write_megatron(folder, sizes.hf_tensors(), llama_args(sizes, 2, 2), [[[0, 1]], [[2, 3]]])
    model = tpload.from_pretrained(folder)
    config = transformers.AutoConfig.for_model(**sizes.hf_config() | {"rms_norm_eps": 1e-5})
    expected = type(model).from_pretrained(None, config=config, state_dict=sizes.hf_tensors())
    assert_same_tensors(model, expected)
    torch.testing.assert_close(greedy_logits(model), greedy_logits(expected), equal_nan=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("has_config", [True, False], ids=["config.json", "config="])
def test_from_a_dcp_run(mixtral, tmp_path, has_config):
    state = {f"_orig_mod.{name}": tensor for name, tensor in mixtral.state_dict().items()}
    dcp.save({"model": state}, checkpoint_id=tmp_path / "run")
    if has_config:
        mixtral.config.save_pretrained(tmp_path / "run")
    else:
        with pytest.raises(tpload.RequestError, match=r"no config\.json"):
            tpload.from_pretrained(tmp_path / "run")
    model = tpload.from_pretrained(tmp_path / "run", config=None if has_config else mixtral.config)
    assert_same_tensors(model, mixtral)
    torch.testing.assert_close(greedy_logits(model), greedy_logits(mixtral))


@pytest.mark.parametrize(
    "on_disk",
    [["model.layers.1"], ["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]],
    ids=",".join,
)
def test_modules_on_disk(folder, tmp_path, on_disk):
    write_model(folder, mixtral_config(tie_word_embeddings=True))
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    modules = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    device_map = dict.fromkeys([*(f"model.{name}" for name in modules), "lm_head"], "cpu")
    device_map |= dict.fromkeys(on_disk, "disk")
    model = tpload.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert model.hf_device_map == device_map
    assert all(next(model.get_submodule(name).parameters()).is_meta for name in on_disk)
    torch.testing.assert_close(greedy_logits(model), greedy_logits(expected))


def test_an_automatic_device_map(folder, mixtral, tmp_path):
    keywords = {"device_map": "auto", "max_memory": {"cpu": mixtral.get_memory_footprint() * 0.9}}
    expected = type(mixtral).from_pretrained(folder, offload_folder=tmp_path / "a", **keywords)
    model = tpload.from_pretrained(folder, offload_dir=tmp_path / "b", **keywords)
    assert model.hf_device_map == expected.hf_device_map
    torch.testing.assert_close(greedy_logits(model), greedy_logits(mixtral))


def test_what_is_no_box_falls_back_and_is_reported(folder):
    write_fp8_model(folder, mixtral_config())
    keywords = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    expected = AutoModelForCausalLM.from_pretrained(folder, **keywords)
    with pytest.warns(tpload.LoadWarning, match="transformers' own code converted 12"):
        model = tpload.from_pretrained(folder, **keywords)
    assert_same_model(model, expected)
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.tpload_report["fallbacks"]


@pytest.fixture
def fp8_modules(monkeypatch):
    """transformers keeps FP8 as stored only on a GPU that computes in it. Loading needs none."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)


def test_block_fp8_fills_fp8_modules_as_stored(folder, fp8_modules):
    stored = write_fp8_model(folder, mixtral_config())
    expected = AutoModelForCausalLM.from_pretrained(folder)
    model = tpload.from_pretrained(folder)
    assert_same_model(model, expected)
    assert model.model.layers[0].mlp.experts.gate_up_proj.dtype == torch.float8_e4m3fn
    assert model.tpload_report["bytes_read"] == byte_count(stored)

    for tensor in model.state_dict().values():
        tensor.zero_()
    tpload.load_into(model, folder, model="none")
    assert_same_tensors(model, expected)


def test_a_fallback_goes_to_disk(folder, tmp_path):
    write_fp8_model(folder, mixtral_config())
    keywords = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    expected = AutoModelForCausalLM.from_pretrained(folder, **keywords)
    device_map = {"model": "disk", "lm_head": "cpu"}
    with pytest.warns(tpload.LoadWarning, match="transformers' own code"):
        model = tpload.from_pretrained(
            folder, device_map=device_map, offload_folder=tmp_path / "offload", **keywords
        )
    torch.testing.assert_close(greedy_logits(model), greedy_logits(expected))


def test_load_into_converts_under_wrappers_and_in_place(folder, mixtral):
    model = build(mixtral.config)
    wrapped = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})})
    address = model.model.layers[0].mlp.experts.gate_up_proj.data_ptr()
    tpload.load_into(wrapped, folder, model="none")
    assert_same_tensors(model, mixtral)
    assert model.model.layers[0].mlp.experts.gate_up_proj.data_ptr() == address


def test_fp8_without_its_config_is_refused(folder):
    write_fp8_model(folder, mixtral_config())
    mixtral_config().save_pretrained(folder)
    with pytest.raises(tpload.RequestError, match="no use without its scale"):
        tpload.from_pretrained(folder, model="none")


def divided_like_transformers(folder, ours, theirs, runs_here):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    warnings.simplefilter("ignore", FutureWarning)
    expected = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(**theirs)
    )
    model = tpload.from_pretrained(folder, exchange="always", verify=True, timeout=30, **ours)
    assert_same_tensors(model, expected)
    stored = byte_count(load_file(folder / "model.safetensors"))
    assert model.tpload_report["bytes_read"] == stored
    assert max(each["bytes_placed"] for each in model.tpload_report["ranks"]) < stored
    if runs_here:
        torch.testing.assert_close(logits_of(model), logits_of(expected))


@ON_HOST_RANKS
@pytest.mark.parametrize("kind", ["tp", "ep", "fsdp", "pp", "fp8"])
def test_two_ranks_read_each_byte_once(folder, kind, fp8_modules):
    (write_fp8_model if kind == "fp8" else write_model)(folder, mixtral_config())
    experts = {"tp_size": 2, "tp_plan": "auto", "enable_expert_parallel": True}
    ours, theirs = {
        "ep": ({"expert_parallel": True}, experts),
        "fsdp": ({"distributed_config": DistributedConfig(fsdp_size=2)}, {"fsdp_size": 2}),
        "pp": ({"pp": 2}, {"pp_size": 2}),
    }.get(kind, ({"tp": 2}, {"tp_size": 2}))
    on_gloo_ranks(2, divided_like_transformers, folder, ours, theirs, kind not in ("pp", "fp8"))


def fall_back_in_halves(folder):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    keywords = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    expected = AutoModelForCausalLM.from_pretrained(folder, **keywords)
    with pytest.warns(tpload.LoadWarning, match="transformers' own code"):
        model = tpload.from_pretrained(folder, tp_plan="auto", **keywords)
    torch.testing.assert_close(logits_of(model), logits_of(expected), rtol=1e-3, atol=1e-3)


@ON_HOST_RANKS
def test_a_fallback_is_sliced(folder):
    write_fp8_model(folder, mixtral_config())
    on_gloo_ranks(2, fall_back_in_halves, folder)


def offload_apart(folder, offload):
    expected = AutoModelForCausalLM.from_pretrained(folder)
    device_map = {"model": "cpu", "lm_head": "disk"}
    model = tpload.from_pretrained(folder, device_map=device_map, offload_folder=offload)
    assert (offload / f"rank-{dist.get_rank()}" / "lm_head.weight.dat").exists()
    torch.testing.assert_close(logits_of(model), logits_of(expected))


def test_replicas_offload_to_folders_of_their_own(folder, mixtral, tmp_path):
    on_gloo_ranks(2, offload_apart, folder, tmp_path / "offload")


def fail_together(folder):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    for wrong in ({"gguf_file": "x"}, {"hidden_sise": 3}):
        with pytest.raises((tpload.Error, TypeError), match=next(iter(wrong))):
            tpload.from_pretrained(folder, tp=2, timeout=30, **wrong if dist.get_rank() else {})
    assert tpload.from_pretrained(folder, tp=2).tpload_report["bytes_read"] > 0


@ON_HOST_RANKS
def test_one_ranks_wrong_keyword_fails_all(folder, llama):
    on_gloo_ranks(2, fail_together, folder)
