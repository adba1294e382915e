"""Each built-in architecture, against the model that transformers builds and saves."""

import json
import re
import shutil

import pytest
import torch

from support.bits import assert_ranks_hold
from support.checkpoints import write_safetensors
from support.command import WARNING, run
from support.families import FAMILIES, VARIANTS, model_class, saved_model
from support.loading import try_load
from support.parallel_forward import assert_ranks_compute_the_model


@pytest.fixture
def saved(family, tmp_path_factory):
    return saved_model(family, tmp_path_factory.getbasetemp())


def inspect(folder):
    return json.loads(run("inspect", folder, "--json").succeeded().stdout)


def assert_splits_and_merges(load, saved, tp):
    loaded = load(saved.folder, ranks=tp)
    assert WARNING not in loaded.outcome.stderr
    assert_ranks_compute_the_model(saved, loaded.ranks)
    assert_ranks_hold(load(loaded.folder).ranks, [saved.tensors])


@pytest.mark.parametrize("family", FAMILIES)
def test_family_splits_and_merges(load, saved):
    for tp in (1, 2, 4):
        assert_splits_and_merges(load, saved, tp)


@pytest.mark.parametrize("family", VARIANTS)
def test_other_heads_and_settings_have_every_rule(saved):
    found = inspect(saved.folder)
    assert sorted(tensor["name"] for tensor in found["tensors"]) == sorted(saved.tensors)
    assert found["missing"] == []
    assert 4 in found["tp_sizes"]


@pytest.mark.long
@pytest.mark.parametrize("family", VARIANTS)
def test_other_heads_and_settings_split_and_merge(load, saved):
    assert_splits_and_merges(load, saved, 2)


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("phi3", {"self_attn.qkv_proj.weight": [["key_value", "query", "key_value"], "hidden"]}),
        ("gpt_oss", {"mlp.experts.gate_up_proj": ["experts", "hidden", ["ffn", "ffn"]]}),
    ],
)
def test_forward_pass_sees_a_wrong_fused_order(load, saved, family, wrong, tmp_path):
    file = tmp_path / "wrong.json"
    file.write_text(json.dumps({"extends": family, "modules": {"model.layers.{layers}": wrong}}))
    loaded = load(saved.folder, "--model", file, ranks=2)
    with pytest.raises(AssertionError, match="do not add up"):
        assert_ranks_compute_the_model(saved, loaded.ranks)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_absent_config_keys_default_as_in_transformers(family, folder):
    kind = model_class(family)
    # An absent nested config means other sizes than an empty one.
    settings = {key: {} for key in FAMILIES[family][1] if key.endswith("_config")}
    if family == "llava":
        settings["vision_config"] = {"model_type": "clip_vision_model"}
    with torch.device("meta"):
        module = kind(kind.config_class(**json.loads(json.dumps(settings))))
    header, end = {}, 0
    for name, tensor in module.state_dict().items():
        span = [end, end := end + tensor.numel()]
        header[name] = {"dtype": "F8_E4M3", "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": family}))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)  # A hole, which takes no room on disk.
    found = inspect(folder)
    shutil.rmtree(folder)
    assert found["missing"] == found["skipped"] == []
    assert 2 in found["tp_sizes"]


@pytest.mark.parametrize(
    "family", ["gpt_neox", "vit", "llava", "gemma3", "mixtral", "qwen3_moe", "deepseek_v3"]
)
def test_state_dict_names_are_read_and_written(load, saved, folder):
    state = saved.module.state_dict()
    for tied in saved.module.all_tied_weights_keys:
        del state[tied]
    assert_ranks_hold(load(saved.folder, "--layout", "hf5_module").ranks, [state])
    write_safetensors(folder, state, saved.config())
    assert_ranks_hold(
        load(folder, "--layout", "hf").ranks, load(saved.folder, "--layout", "hf").ranks
    )


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize(
    "prefixes",
    [
        {"vision_tower.": "vision_tower.vision_model."},
        {
            "vision_tower.": "model.vision_tower.vision_model.",
            "multi_modal_projector.": "model.multi_modal_projector.",
            "language_model.model.": "model.language_model.",
            "language_model.lm_head.": "lm_head.",
        },
    ],
    ids=["published", "transformers-4-module"],
)
def test_composites_under_their_older_prefixes(load, saved, folder, prefixes):
    def older(name):
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(prefix, "") + name.removeprefix(prefix)

    tensors = {older(name): tensor for name, tensor in saved.tensors.items()}
    loaded = load(write_safetensors(folder, tensors, saved.config()), ranks=2)
    assert WARNING not in loaded.outcome.stderr
    ranks = [{name: held[older(name)] for name in saved.tensors} for held in loaded.ranks]
    assert_ranks_compute_the_model(saved, ranks)


@pytest.mark.parametrize("family", ["llava"])
def test_composite_with_an_unknown_part_loads_whole(load, saved, folder):
    config = saved.config()
    config["text_config"]["model_type"] = "unheard_of"
    write_safetensors(folder, saved.tensors, config)
    assert_ranks_hold(load(folder).ranks, [saved.tensors])
    try_load(folder, ranks=2).failed(2, "no rule", "language_model", "--model")


@pytest.mark.parametrize("family", ["bert"])
def test_bert_as_first_published(load, saved, folder):
    def older(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    folder.mkdir()
    shutil.copy(saved.folder / "config.json", folder)
    state = {older(name): tensor for name, tensor in saved.module.state_dict().items()}
    state["bert.embeddings.position_ids"] = torch.arange(512)[None]
    torch.save(state, folder / "pytorch_model.bin")
    loaded = load(folder, ranks=2)
    assert sorted(loaded.ranks[0]) == sorted(map(older, saved.tensors))
    ranks = [{name: held[older(name)] for name in saved.tensors} for held in loaded.ranks]
    assert_ranks_compute_the_model(saved, ranks)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize(("option", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_protected_modules_are_those_of_transformers(load, saved, family, option, dtype):
    def in_fp32(tensors):
        return {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}

    expected = model_class(family).from_pretrained(saved.folder, dtype=dtype).state_dict()
    assert in_fp32(load(saved.folder, "--dtype", option).ranks[0]) == in_fp32(expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_expert_parallel_deals_whole_experts(load, saved):
    expected = load(saved.folder, ranks=2).ranks
    for rank, held in enumerate(expected):
        for name, whole in saved.tensors.items():
            if single := re.search(r"\.experts\.(\d+)\.", name):
                held[name] = whole
                if int(single[1]) // 2 != rank:
                    del held[name]
            elif ".experts." in name:
                held[name] = whole.chunk(2)[rank]
    loaded = load(saved.folder, "--expert-parallel", ranks=2)
    assert_ranks_hold(loaded.ranks, expected)
    assert_ranks_hold(load(loaded.folder).ranks, [saved.tensors])


def as_vllm_holds(held, whole, rank, tp):
    """vLLM's parameters, from a rank's plain slices."""
    held = dict(held)

    def fuse(fused, *parts):
        for name in [name for name in held if f".{parts[0]}." in name]:
            pieces = [held.pop(name.replace(parts[0], part)) for part in parts]
            held[name.replace(parts[0], fused)] = torch.cat(pieces)

    def stack(stacked, part):
        ending = f".0.{part}.weight"
        for experts in [
            name.removesuffix(ending) for name in held if name.endswith(f"experts{ending}")
        ]:
            pieces = [held.pop(f"{experts}.{number}.{part}.weight") for number in range(4)]
            held[f"{experts}.{stacked}"] = torch.stack(pieces)

    if any(".k_proj." in name for name in held):
        fuse("qkv_proj", "q_proj", "k_proj", "v_proj")
    fuse("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa")
    fuse("gate_up_proj", "gate_proj", "up_proj")
    fuse("gate_up_proj", "w1", "w3")
    stack("w13_weight", "gate_up_proj")
    stack("w2_weight", "down_proj")
    stack("w2_weight", "w2")
    for name in held:
        if re.search(r"\.c_(attn|proj|fc)\.weight", name):
            held[name] = held[name].T
        elif re.search(r"(embed_tokens|wte|lm_head)\.weight", name):
            padded = torch.nn.functional.pad(whole[name], (0, 0, 0, -len(whole[name]) % 64))
            held[name] = padded.chunk(tp)[rank]
    return held


@pytest.mark.parametrize(
    "family", ["qwen2", "phi3", "gpt2", "gemma3", "mixtral", "qwen3_moe", "deepseek_v3"]
)
def test_vllm_layout(load, saved):
    whole = load(saved.folder, "--layout", "hf").ranks[0]
    plain = load(saved.folder, "--layout", "hf", ranks=2).ranks
    loaded = load(saved.folder, "--layout", "vllm", ranks=2)
    assert_ranks_hold(
        loaded.ranks, [as_vllm_holds(held, whole, rank, 2) for rank, held in enumerate(plain)]
    )
    assert_ranks_hold(load(loaded.folder, "--layout", "hf").ranks, [whole])


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen2", "meta"), ("gpt_oss", "vllm"), ("llava", "megatron")]
)
def test_layout_that_a_family_lacks_is_refused(saved, layout):
    try_load(saved.folder, "--layout", layout).failed(2, layout)


@pytest.mark.parametrize("family", ["deepseek_v3"])
def test_deepseek_under_its_own_names_and_config(load, saved, folder):
    modules = {"self_attn": "attn", "mlp": "ffn", "embed_tokens": "embed", "lm_head": "head"}
    modules |= {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    modules |= {"q_a_proj": "wq_a", "q_a_layernorm": "q_norm", "q_b_proj": "wq_b", "o_proj": "wo"}
    modules |= {"kv_a_proj_with_mqa": "wkv_a", "kv_a_layernorm": "kv_norm", "kv_b_proj": "wkv_b"}
    modules |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    modules |= {"e_score_correction_bias": "bias"}
    keys = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    keys |= {"intermediate_size": "inter_dim", "moe_intermediate_size": "moe_inter_dim"}
    keys |= {"first_k_dense_replace": "n_dense_layers"}
    tensors = {
        ".".join(modules.get(part, part) for part in name.removeprefix("model.").split(".")): tensor
        for name, tensor in saved.tensors.items()
    }
    config = {keys.get(key, key): value for key, value in FAMILIES["deepseek_v3"][1].items()}
    write_safetensors(folder, tensors, config)
    assert_ranks_compute_the_model(saved, load(folder, "--layout", "hf", ranks=2).ranks)


ON_DISK = {
    "gpt_neox": {"lm_head": "embed_out"},
    "vit": {"vit.layers": "vit.encoder.layer"},
}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llava", "gemma3"}))
def test_modules_are_ordered_and_sized_as_in_transformers(saved, family):
    """A device map depends on the order, on what stays together, and on computed buffers."""
    from accelerate import infer_auto_device_map
    from accelerate.utils import compute_module_sizes

    def device_of(name, device_map):
        return device_map[max((key for key in device_map if name.startswith(key)), key=len)]

    def on_disk(name):
        for in_memory, stored in ON_DISK.get(family, {}).items():
            name = name.replace(in_memory, stored)
        return name

    total = compute_module_sizes(saved.module)[""]
    for budget in (total * 4 // 5, total * 19 // 20):
        expected = infer_auto_device_map(
            saved.module,
            {0: budget, "cpu": 2 * total},
            no_split_module_classes=list(saved.module._no_split_modules),
        )
        expected = {on_disk(name): device for name, device in expected.items()}
        options = ("--device-map", "sequential", "--max-memory", f"0={budget},cpu={2 * total}")
        planned = json.loads(run("plan", saved.folder, *options, "--json").succeeded().stdout)
        for name in saved.tensors:
            assert device_of(name, planned["device_map"]) == device_of(name, expected), name
