"""A setting is carried into the other format, known to be harmless, or named.

formats/test_megatron_writer.py compares translations of Megatron's args with its own logits.
"""

import json

import pytest
import torch
from transformers import AutoConfig

import tpload
from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import WARNING, run
from support.loading import try_load
from support.megatron import llama_args, stage_state, write_megatron, write_rank
from support.models import Llama
from support.resharding import logits, read_hf, reshard

MODEL = Llama(heads=4, kv_heads=2, head_dim=16)
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
MISTRAL_PARAMS = MODEL.meta_params() | {"hidden_dim": MODEL.ffn, "norm_eps": 1e-6}
YARN = {"factor": 8, "original_max_position_embeddings": 16}
HF_YARN = YARN | {"rope_type": "yarn", "beta_fast": 2, "beta_slow": 0.5}
MISTRAL_YARN = YARN | {"beta": 2, "alpha": 0.5}

# Options of training, and of features that are not in use.
TRAINING_ARGS = {
    "adam_beta2": 0.95,
    "apply_layernorm_1p": False,
    "apply_query_key_layer_scaling": True,
    "attention_dropout": 0.1,
    "bias_swiglu_fusion": True,
    "consumed_train_samples": 4096,
    "data_path": [str(number) for number in range(2000)],
    "exp_avg_dtype": torch.float32,
    "kv_lora_rank": 32,
    "lr_decay_style": "cosine",
    "moe_layer_freq": 1,
    "moe_router_score_function": "sigmoid",
    "mscale": 1.0,
    "no_rope_freq": None,
    "qk_l2_norm": False,
    "rotary_percent": 1.0,
    "softmax_type": "vanilla",
    "tokenizer_model": b"\xff",
    "use_distributed_optimizer": True,
}


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_params(folder, **changes):
    write_json(write_meta(folder, MODEL, 1) / "params.json", MISTRAL_PARAMS | changes)
    return folder


def write_args(folder, tp=1, **changes):
    return write_megatron(folder, MODEL.hf_tensors(), llama_args(MODEL, tp, 1, **changes))


def write_experts_args(folder, **changes):
    """Only the router is stored, which is enough to give a config."""
    args = llama_args(MODEL, 1, 1, num_layers=1, num_experts=4, **changes)
    router = {"decoder.layers.0.mlp.router.weight": torch.ones(4, MODEL.hidden)}
    write_rank(folder, "mp_rank_00", args, [router])
    return folder


def convert(source, target="hf"):
    """The outcome, and the folder that it writes."""
    out = source.with_name(f"{source.name}-{target}")
    return run("reshard", source, out, "--to", target), out


def convert_quietly(source, target="hf"):
    outcome, out = convert(source, target)
    assert outcome.succeeded().stderr == ""
    return out


def only_warning(outcome):
    [line] = outcome.succeeded().stderr.splitlines()
    assert line.startswith(WARNING)
    return line


@pytest.mark.parametrize(
    ("params", "config"),
    [
        ({"yarn": MISTRAL_YARN}, {"rope_scaling": HF_YARN}),
        (
            {"yarn": MISTRAL_YARN | {"apply_scale": False}},
            {"rope_scaling": HF_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        ),
        (
            {
                "yarn": MISTRAL_YARN,
                "llama_4_scaling": {"beta": 0.5, "original_max_position_embeddings": 16},
            },
            {"model_type": "ministral3", "head_dim": 16, "rms_norm_eps": 1e-6}
            | {"rope_parameters": HF_YARN | {"llama_4_scaling_beta": 0.5, "rope_theta": 1e4}},
        ),
        ({"_sliding_window": 8}, {"sliding_window": 8}),
        ({"activation": "gelu"}, {"hidden_act": "gelu"}),
    ],
    ids=["yarn", "unscaled yarn", "scaled queries", "window", "activation"],
)
def test_params_give_the_logits_of_the_config_that_they_stand_for(folder, tmp_path, params, config):
    meta = reshard(write_hf(folder, MODEL), tmp_path / "meta", "--to", "meta")
    (meta / "config.json").unlink()
    write_json(meta / "params.json", MISTRAL_PARAMS | params)
    plain = logits(folder)
    write_json(folder / "config.json", MODEL.hf_config() | MISTRAL | config)
    expected = logits(folder)
    assert not torch.equal(expected, plain)
    assert torch.equal(logits(convert_quietly(meta)), expected)


@pytest.mark.parametrize(
    "params",
    [
        {"moe": {"num_experts": 8}},
        {"sliding_window": [None, 8]},
        {"use_qk_norm": True},
        {"yarn": {"factor": 8}},
        {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 16}},
    ],
    ids=lambda params: next(iter(params)),
)
def test_params_without_a_translation_need_a_config_beside_them(folder, params):
    outcome, out = convert(write_params(folder, **params))
    outcome.failed(2, "params.json", *params, "config.json beside")
    assert not (out / "config.json").exists()
    config = MODEL.hf_config() | MISTRAL | {"rope_scaling": HF_YARN}
    write_json(folder / "config.json", config)
    assert next(iter(params)) in only_warning(convert(folder)[0])
    assert json.loads((out / "config.json").read_text()) == config


def test_a_config_that_lacks_the_scaling_of_params_is_not_used(folder):
    write_json(write_params(folder, yarn=MISTRAL_YARN) / "config.json", MODEL.hf_config())
    outcome, out = convert(folder)
    assert "contradicts params.json in yarn" in only_warning(outcome)
    assert AutoConfig.from_pretrained(out).rope_parameters["factor"] == 8


def test_unknown_params_are_named(folder):
    write_params(folder, depth_scale=2, unset=None, yarn=MISTRAL_YARN | {"ramp": 1})
    assert only_warning(convert(folder)[0]).endswith(": depth_scale, yarn.ramp")


def test_a_setting_of_the_wrong_kind_is_named(folder):
    convert(write_params(folder, yarn={"factor": "8x"}))[0].failed(1, "params.json", "yarn.factor")


@pytest.mark.parametrize(("extra", "scaled"), [({}, True), ({"attention_factor": 1.0}, False)])
def test_yarn_reaches_a_mistrals_params(folder, extra, scaled):
    config = AutoConfig.for_model(**MODEL.hf_config() | MISTRAL, rope_parameters=HF_YARN | extra)
    write_safetensors(folder, MODEL.hf_tensors(), json.loads(config.to_json_string(use_diff=False)))
    params = json.loads((convert_quietly(folder, "meta") / "params.json").read_text())
    assert params["yarn"] == MISTRAL_YARN | {"apply_scale": scaled}
    assert "sliding_window" not in params


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_scaling": HF_YARN}, "cannot express this model's rope_scaling"),
        (MISTRAL | {"rope_parameters": HF_YARN | {"truncate": False}}, "model's rope_parameters"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"logits_scaling": 8}, "not translated: logits_scaling"),
    ],
)
def test_what_params_cannot_say_is_named(folder, config, words):
    write_safetensors(folder, MODEL.hf_tensors(), MODEL.hf_config() | config)
    assert words in only_warning(convert(folder, "meta")[0])


def test_args_of_training_make_no_noise_and_no_difference(folder, tmp_path):
    out = convert_quietly(write_args(folder, **TRAINING_ARGS, norm_epsilon=1e-6))
    assert AutoConfig.from_pretrained(out).architectures == ["LlamaForCausalLM"]
    assert torch.equal(logits(out), logits(write_hf(tmp_path / "reference", MODEL)))


def test_unknown_args_get_one_warning(folder):
    flags = {f"a_forks_flag_{number}": False for number in range(20)}
    warning = only_warning(convert(write_args(folder, scale_emb=12, **flags))[0])
    assert "not translated: scale_emb, a_forks_flag_0" in warning
    assert warning.endswith("13 more")


def test_megatron_fixes_all_but_the_factor_of_llama_3s_scaling(folder):
    out = convert_quietly(write_args(folder, use_rope_scaling=True, rope_scaling_factor=32.0))
    assert AutoConfig.from_pretrained(out).rope_parameters == {
        "rope_type": "llama3",
        "rope_theta": 1e4,
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }


def test_from_pretrained_builds_no_other_model_than_args_describe(folder, tmp_path):
    saved = reshard(write_args(folder, use_mup=True), tmp_path / "saved")
    for source in [folder, saved]:
        with pytest.raises(tpload.RequestError, match="no translation for use_mup"):
            tpload.from_pretrained(source)


def test_megatrons_window_leaves_out_the_token_itself(folder):
    config = AutoConfig.from_pretrained(convert_quietly(write_args(folder, window_size=(7, 0))))
    assert (config.model_type, config.sliding_window) == ("mistral", 8)


@pytest.mark.parametrize(
    ("write", "args"),
    [
        (write_args, {"position_embedding_type": "none"}),
        (write_args, {"no_rope_freq": 2}),
        (write_args, {"no_rope_freq": [0, 1]}),
        (write_args, {"qk_l2_norm": True}),
        (write_args, {"use_mup": True}),
        (write_args, {"rotary_percent": 0.5}),
        (write_args, {"window_size": (4, 4)}),
        (write_args, {"mscale": 0.7, "position_embedding_type": "yarn"}),
        (write_experts_args, {"moe_router_score_function": "sigmoid"}),
        (write_experts_args, {"moe_router_pre_softmax": True}),
        (write_experts_args, {"moe_router_topk_scaling_factor": 2.5}),
        (write_experts_args, {"moe_router_load_balancing_type": "sinkhorn"}),
        (write_experts_args, {"add_qkv_bias": True}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_args_without_a_translation_are_refused(folder, write, args):
    convert(write(folder, **args))[0].failed(2, next(iter(args)), "config.json beside")


def test_such_args_still_split_and_are_not_forgotten_by_a_saved_folder(folder, tmp_path):
    saved = tmp_path / "saved"
    split = run("reshard", write_args(folder, qk_l2_norm=True), saved, "--tp", 2)
    assert "qk_l2_norm" in only_warning(split)
    for target in ["hf", "meta"]:
        convert(saved, target)[0].failed(2, "qk_l2_norm")


@pytest.mark.parametrize("args", [{"use_mup": True}, {"rotary_base": 500000}])
def test_a_config_beside_args_counts_and_what_it_may_lack_is_named(folder, args):
    write_json(write_args(folder, **args) / "config.json", MODEL.hf_config())
    outcome, out = convert(folder)
    assert only_warning(outcome).endswith(next(iter(args)))
    assert json.loads((out / "config.json").read_text()) == MODEL.hf_config()
    assert_ranks_hold([read_hf(out)], [MODEL.hf_tensors()])


@pytest.mark.parametrize("flag", ["apply_layernorm_1p", "rotary_interleaved"])
def test_weights_with_another_meaning_stay_in_megatrons_layout(folder, tmp_path, flag):
    write_json(write_args(folder, tp=2, **{flag: True}) / "config.json", MODEL.hf_config())
    saved = reshard(folder, tmp_path / "saved")
    for source in [folder, saved]:
        convert(source)[0].failed(2, flag, "native layout")
    try_load(folder, "--layout", "vllm", "--model", "llama").failed(2, flag)
    try_load(write_hf(tmp_path / "base", MODEL), "--overlay", folder).failed(2, flag)


def test_a_users_architecture_is_trusted_with_such_weights(folder, tmp_path):
    write_args(folder, rotary_interleaved=True)
    write_json(folder / "config.json", MODEL.hf_config())
    write_json(tmp_path / "own.json", {"extends": "llama"})
    out = tmp_path / "out"
    outcome = run("reshard", folder, out, "--to", "hf", "--model", tmp_path / "own.json")
    assert "rotary_interleaved" in only_warning(outcome)
    assert json.loads((out / "config.json").read_text()) == MODEL.hf_config()


def test_ranks_may_differ_only_in_args_that_make_no_difference(folder):
    def write_second_rank(**changes):
        args = llama_args(MODEL, 2, 1, **changes)
        write_rank(folder, "mp_rank_01", args, [stage_state(MODEL.hf_tensors(), [0, 1], args, 1)])

    write_args(folder, tp=2, rank=0)
    write_second_rank(rank=1, local_rank=1)
    convert_quietly(folder)
    write_second_rank(rank=1, qk_l2_norm=True)
    run("inspect", folder).failed(1, "mp_rank_01", "different saves")
