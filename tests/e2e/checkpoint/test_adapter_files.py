"""--adapter with files written by hand: unusual ones, and all that is refused."""

import pytest
import torch
from safetensors.torch import save_file

import tpload
from support.adapters import PREFIX, factors, product_of, write_adapter
from support.bits import assert_ranks_hold, assert_same_bits
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.loading import try_load
from support.models import Llama, random_tensors
from support.quantized import Fp8, Gptq, quantized
from support.resharding import kinds_and_tensors, verify

MODEL = Llama(heads=4, kv_heads=2, head_dim=16, ffn_multiple=32, layers=1)
KEY = "model.layers.0.self_attn.k_proj"
LORA = factors(KEY, (32, 64))
A, B = LORA
CONVOLUTION = {A: torch.ones(2, 64, 1, 1), B: torch.ones(32, 2, 1, 1)}
BIAS = {f"{KEY}.lora_B.bias": torch.ones(32)}

# The tensors, the settings, the exit status, and what the message names.
REFUSED = {
    "DoRA": (LORA, {"use_dora": True}, 2, "use_dora"),
    "another method": (LORA, {"peft_type": "IA3"}, 2, "IA3"),
    "PiSSA": (LORA, {"init_lora_weights": "pissa_niter_4"}, 2, "pissa_niter_4"),
    "experts": (LORA, {"target_parameters": ["experts.down_proj"]}, 2, "target_parameters"),
    "a variant with its defaults": (LORA, {"kasa_config": {}}, 2, "KaSA"),
    "an unknown key": (LORA, {"use_novelty": True}, 2, "use_novelty"),
    "a pattern of Python's own": (LORA, {"alpha_pattern": {"(?i)K_PROJ": 1}}, 1, "alpha_pattern"),
    "no alpha": (LORA, {"lora_alpha": None}, 1, "lora_alpha"),
    "an infinite scale": (LORA, {"alpha_pattern": {"k_proj": -1e39}}, 1, "too large"),
    "another rank": (LORA, {"rank_pattern": {"k_proj": 3}}, 1, "gives it rank 3"),
    "the wrong way round": (LORA, {"fan_in_fan_out": True}, 1, "correct fan_in_fan_out"),
    "an unknown tensor": (LORA | {f"{KEY}.lora_E": torch.ones(2)}, {}, 2, "lora_E"),
    "half a pair": (factors("lm_head", (50, 64)) | {A: LORA[A]}, {}, 1, KEY),
    "integers": (LORA | {A: LORA[A].to(torch.int8)}, {}, 2, "int8"),
    "a convolution": (CONVOLUTION, {}, 2, "convolutions"),
    "an unannounced bias": (LORA | BIAS, {}, 1, "lora_bias"),
    "a bias that the base lacks": (LORA | BIAS, {"lora_bias": True}, 1, f"{KEY}.bias"),
    "another model's module": (factors(KEY.replace("0", "7"), (32, 64)), {}, 1, "layers.7"),
    "a stray tensor": (LORA | {"v_head.weight": torch.ones(3)}, {}, 1, "v_head.weight"),
    "added tokens": ({"lm_head.weight": torch.ones(52, 64)}, {}, 1, "added tokens"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_merged_is_refused_by_name(folder, tmp_path, case):
    tensors, settings, status, words = REFUSED[case]
    adapter = write_adapter(tmp_path / "adapter", tensors, **settings)
    outcome = run("inspect", write_hf(folder, MODEL), "--adapter", adapter)
    outcome.failed(status, f"--adapter {adapter}", words)


@pytest.mark.parametrize("scheme", [Fp8("channel"), Gptq()], ids=str)
@pytest.mark.parametrize("model", ["llama", "none"])
def test_a_quantised_base_is_refused(folder, tmp_path, scheme, model):
    config = MODEL.hf_config() | {"quantization_config": scheme.config()}
    write_safetensors(folder, quantized(MODEL.hf_tensors(), scheme), config)
    adapter = write_adapter(tmp_path / "adapter", LORA)
    run("inspect", folder, "--adapter", adapter, "--model", model).failed(2, KEY, "is quantised")


def test_a_folder_that_is_no_whole_adapter_is_refused(folder, tmp_path):
    write_hf(folder, MODEL)
    run("plan", folder, "--adapter", folder).failed(1, "holds no adapter_model")
    adapter = write_adapter(tmp_path / "adapter", LORA)
    run("plan", folder / "config.json", "--adapter", adapter).failed(2, "an adapter")
    save_file(LORA, adapter / "adapter_model.safetensors")
    run("plan", folder, "--adapter", adapter).failed(2, PREFIX)
    (adapter / "adapter_config.json").unlink()
    run("plan", folder, "--adapter", adapter).failed(1, "has no adapter_config.json")


def test_an_unknown_key_that_is_off_is_named(folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", LORA, use_novelty=False, use_dora=False)
    write_hf(folder, MODEL)
    for command in ["inspect", "plan", "load", "verify"]:
        outcome = run(command, folder, "--adapter", adapter).succeeded()
        assert "which are off: use_novelty\n" in outcome.stdout + outcome.stderr, command


def test_an_adapters_files_are_never_overwritten(folder, tmp_path):
    options = [write_hf(folder, MODEL), "--adapter", adapter := write_adapter(tmp_path / "a", LORA)]
    for option in ["--report", "--trace"]:
        try_load(*options, option, adapter / "adapter_config.json").failed(2, "own file")
    run("reshard", *options, adapter, "--force").failed(2, "never overwritten")


def test_ranks_must_name_the_same_adapters(folder, tmp_path):
    options = ["--adapter", write_adapter(tmp_path / "adapter", LORA)]
    outcome = try_load(write_hf(folder, MODEL), ranks=2, rank_arguments=lambda rank: options * rank)
    outcome.failed(2, "options differ", "--adapter")


def test_verify_sees_the_merged_values(folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", LORA | {A: LORA[A] * torch.nan})
    verdict = verify(write_hf(folder, MODEL), "--adapter", adapter)
    assert kinds_and_tensors(verdict["warnings"]) == {("nan", f"{KEY}.weight")}


def test_an_adapter_goes_on_top_of_a_diff(folder, tmp_path, load):
    base, name = MODEL.hf_tensors(), f"{KEY}.weight"
    (diff := tmp_path / "diff").mkdir()
    torch.save({name: base[name].float() / 3}, diff / "consolidated.00-of-01.model-diff.pth")
    adapter = write_adapter(tmp_path / "adapter", LORA)
    [held] = load(write_hf(folder, MODEL), "--adapter", adapter, "--overlay", diff).ranks
    expected = base[name].float() + base[name].float() / 3 + product_of(LORA, KEY)
    assert_same_bits(held[name], expected.bfloat16(), name)


@pytest.mark.filterwarnings("error")
def test_an_adapter_beside_its_base_is_merged_when_it_is_named(folder):
    write_adapter(write_hf(folder, MODEL), LORA)
    name = f"{KEY}.weight"
    merged = tpload.from_pretrained(folder, adapters=folder).get_parameter(name)
    assert_same_bits(merged, (MODEL.hf_tensors()[name] + product_of(LORA, KEY)).bfloat16(), name)


@pytest.mark.parametrize("turned", [False, True])
def test_any_shape_is_merged_in_little_staging(folder, tmp_path, load, device, turned):
    """Rows longer than a window, factors larger than their cache, and single rows and columns."""
    shapes = {"wide": (7, 9001), "tall": (3001, 53), "row": (1, 77), "column": (77, 1)}
    shapes |= {"square": (61, 61), "one": (1, 1)}
    lora, base, expected = {}, {}, {}
    for module, weight in random_tensors(shapes, torch.float16).items():
        lora |= factors(module, weight.shape, rank=19)
        merged = (weight + product_of(lora, module) * (3 / 19)).half()
        name = f"trunk.{module}.weight"
        base[name], expected[name] = ((t.T if turned else t).contiguous() for t in (weight, merged))
    lora = {name: factor.bfloat16() for name, factor in lora.items()}
    adapter = write_adapter(tmp_path / "adapter", lora, r=19, lora_alpha=3, fan_in_fan_out=turned)
    options = ["--adapter", adapter, "--staging", "1MiB"]
    loaded = load(write_safetensors(folder, base), *options, device=device)
    assert_ranks_hold(loaded.ranks, [expected])


def test_a_tie_that_no_architecture_describes_is_not_left_standing(folder, tmp_path):
    write_hf(folder, tied := Llama(tied=True))
    copy = {"model.embed_tokens.weight": torch.ones(tied.vocabulary, tied.hidden)}
    adapter = write_adapter(tmp_path / "adapter", copy, modules_to_save=["embed_tokens"])
    run("inspect", folder, "--adapter", adapter, "--model", "none").failed(2, "ends the tie")
