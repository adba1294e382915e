"""`--load-format tpload` in SGLang's own wheel, against its default loader, on the CPU."""

import json
import shutil

import pytest

from support import engine_process
from support.checkpoints import write_hf, write_safetensors
from support.engine_models import (
    EXPERT_LAYERS,
    EXPERTS,
    FORMS,
    LLAMA,
    stored_bytes,
    write_family,
    write_many_experts,
    write_other_format,
    write_quantised,
)
from support.engine_process import EngineError, Load
from support.web_server import WebServer

pytestmark = pytest.mark.long

# SGLang's own loader cannot load these here, so nothing is compared:
# - They need CUDA, or kernels that the CPU lacks: DeepSeek-V3.2, GLM-MoE-DSA, HY-V4, EXAONE 4 and
#   MoE, Flint, Mamba, Falcon-Mamba.
# - It refuses the tiny checkpoint that transformers writes: DBRX, DeepSeek-V4, Dots3, Ergo, Gemma 3
#   with vision, Gemma 3n, Gemma 4, Granite-MoE-Hybrid, Hunyuan, HY-V3, LFM3, LongCat-Flash,
#   Mamba 2, MiMo-V2-Flash, OLMoE.
# Not tried: families with no class in transformers, Grok's per-rank files, MXFP4, ModelOpt's
# formats, elastic experts.
FAMILIES = """afmoe apertus arcee beam cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3
    ernie4_5_moe exaone falcon_h1 gemma gemma2 gemma3_text glm4 glm4_moe glm4_moe_lite
    gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoeshared hrm_text internlm3 iquestcoder kimi_k2 kimi_linear laguna lfm2 lfm2_moe llama
    llama4 llama4_text mellum minicpm3 minimax_m2 ministral3 mistral mistral3 mistral4 mixtral
    nemotron_h olmo olmo2 opt param2moe persimmon phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3
    qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe sarvam_mla sarvam_moe stablelm
    starcoder2 whisper zaya""".split()  # noqa: SIM905
# In percent. The others take nothing whole.
MOST_WHOLE = {"llama4": 50} | dict.fromkeys(
    """apertus falcon_h1 gemma gemma2 gpt_oss qwen3_5 qwen3_5_moe qwen3_next qwen3_vl
    qwen3_vl_moe""".split(),  # noqa: SIM905
    3,
)


def assert_same_parameters(folder, *arguments, tp=2, **request):
    arguments = ["--tp-size", str(tp), *map(str, arguments)]
    return engine_process.assert_same_parameters(
        "sglang", folder=folder, arguments=arguments, **request
    )


def write_for_sglang(family, folder):
    """With what published configs have and SGLang needs. Its CPU path insists on YaRN."""
    file = write_family(family, folder) / "config.json"
    config = json.loads(file.read_text())
    if "hidden_activation" in config:
        config["hidden_act"] = config["hidden_activation"]
    if "kv_lora_rank" in config:
        yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
        config["rope_parameters"] = {"rope_theta": 1e4} | yarn
        config = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "greedy"} | config
    if family == "qwen2_vl":
        config["vision_config"]["in_chans"] = 3
    file.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, folder):
    write_for_sglang(family, folder)
    for tp in (1, 2):
        for load in assert_same_parameters(folder, tp=tp):
            assert load.percent_whole <= MOST_WHOLE.get(family, 0)


@pytest.mark.parametrize("form", [*FORMS, "fp8-block experts", "fp8-tensor experts"])
def test_a_quantised_form(form, folder):
    if form == "w4a16":
        pytest.skip("SGLang builds no such layer without a GPU")
    write_quantised(form, folder)
    for tp in (1, 2):
        loads = assert_same_parameters(
            folder, "--dtype", "float16" if form == "awq" else "bfloat16", tp=tp
        )
        assert all(load.percent_whole == 0 for load in loads)


@pytest.mark.parametrize(
    ("family", "tp", "arguments"),
    [
        ("llama", 2, ["--pp-size", 2]),
        ("qwen3_moe", 2, ["--ep-size", 2]),
        ("deepseek_v3", 2, ["--attn-dp-size", 2]),
    ],
    ids=["tp and pp", "experts", "dp attention"],
)
def test_a_way_to_run(family, tp, arguments, folder):
    loads = assert_same_parameters(write_for_sglang(family, folder), *arguments, tp=tp)
    assert all(load.percent_whole == 0 for load in loads)


def test_a_draft_model(folder):
    loads = assert_same_parameters(write_for_sglang("deepseek_v3", folder), is_draft=True)
    assert all(load.bytes_read < stored_bytes(folder) for load in loads)


def test_a_second_start_places_most_experts_from_the_cache(folder, tmp_path):
    cache = tmp_path / "cache"
    first = assert_same_parameters(write_many_experts(folder), cache=cache)
    assert [load.from_cache for load in first] == [0, 0]
    second = assert_same_parameters(write_many_experts(tmp_path / "tuned"), cache=cache)
    assert all(load.from_cache > 0.8 * 3 * EXPERTS * EXPERT_LAYERS for load in second)


def test_an_update_from_disk_has_the_servers_settings_but_not_its_path(folder, tmp_path):
    negated = {name: -each for name, each in LLAMA.hf_tensors().items()}
    following = write_safetensors(tmp_path / "next", negated, LLAMA.hf_config())
    extra = {"record": False, "path": write_hf(folder, LLAMA), "num_threads": 2}
    loads = assert_same_parameters(folder, next_folder=following, extra=extra)
    assert loads == [Load(stored_bytes(folder), 100)] * 4


def test_an_update_from_disk_is_recorded(folder, tmp_path):
    negated = {name: -each for name, each in LLAMA.hf_tensors().items()}
    following = write_safetensors(tmp_path / "next", negated, LLAMA.hf_config())
    loads = assert_same_parameters(write_hf(folder, LLAMA), next_folder=following)
    assert loads == [Load(stored_bytes(folder), 0)] * 4


def test_sglang_still_reads_adapters_itself(folder):
    write_hf(folder, LLAMA)
    assert len(assert_same_parameters(folder, adapter=folder, extra={"staging": "8MiB"})) == 2


def test_a_megatron_run(folder, tmp_path):
    other = write_other_format("megatron", write_hf(folder, LLAMA), tmp_path / "other")
    assert all(load.percent_whole == 0 for load in assert_same_parameters(folder, ours=other))


def test_the_path_key_takes_an_address(folder, tmp_path):
    (name := tmp_path / "name").mkdir()
    shutil.copy(write_hf(folder, LLAMA, files=2) / "config.json", name)
    with WebServer(folder) as server:
        assert_same_parameters(folder, ours=name, extra={"path": server.url})


def test_a_model_at_s3_keeps_the_load_format():
    found, _ = engine_process.ask("sglang", "load_formats", name="s3://bucket/run")
    assert found == {"auto": "runai_streamer", "tpload": "tpload"}


def test_a_bad_setting_is_refused(folder):
    with pytest.raises(EngineError, match="did you mean 'staging'"):
        assert_same_parameters(write_hf(folder, LLAMA), tp=1, extra={"stagin": "1GiB"})


def test_the_comparison_sees_one_changed_element(folder, tmp_path):
    tensors = LLAMA.hf_tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][3, -1] += 1
    changed = write_safetensors(tmp_path / "changed", tensors, LLAMA.hf_config())
    with pytest.raises(AssertionError, match="down_proj"):
        assert_same_parameters(write_hf(folder, LLAMA), ours=changed)
