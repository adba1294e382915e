"""`--load-format tpload` in vLLM's own wheel, against its default loader, on the CPU."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import engine_process
from support.checkpoints import write_hf, write_safetensors
from support.engine_models import (
    EXPERT_LAYERS,
    EXPERTS,
    FORMS,
    HYBRID,
    LATENT,
    LLAMA,
    PLAIN,
    stored_bytes,
    write_family,
    write_many_experts,
    write_other_format,
    write_quantised,
    write_runnable,
)
from support.engine_process import EngineError, Load, ask, loads_in
from support.programs import ROOT
from support.resharding import read_hf
from support.s3_server import s3_server
from support.web_server import WebServer, require_s3_server

pytestmark = pytest.mark.long

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}

# The others take nothing whole.
MOST_WHOLE = {"gpt_oss": 2, "falcon_h1": 1, "nemotron_h": 1, "llama4_text": 40}


def assert_same_parameters(folder, tp=2, engine=None, **request):
    engine = {"tensor_parallel_size": tp} | (engine or {})
    return engine_process.assert_same_parameters("vllm", folder=folder, engine=engine, **request)


@pytest.mark.parametrize("family", PLAIN + HYBRID + LATENT)
def test_a_family(family, folder):
    write_family(family, folder)
    for tp in (1, 2):
        for load in assert_same_parameters(folder, tp):
            assert load.percent_whole <= MOST_WHOLE.get(family, 0)
            assert load.bytes_read <= stored_bytes(folder) * (1 + load.percent_whole / 100 + 0.01)


@pytest.mark.parametrize("form", [*FORMS, "fp8-block experts", "fp8-tensor experts"])
def test_a_quantised_form(form, folder):
    write_quantised(form, folder)
    for tp in (1, 2):
        assert all(load.percent_whole < 1 for load in assert_same_parameters(folder, tp))


def test_mxfp4_experts(folder):
    config = json.loads((write_family("gpt_oss", folder) / "config.json").read_text())
    tensors = read_hf(folder)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(256, (experts, rows, columns // 32)).byte()
    config["quantization_config"] = {"quant_method": "mxfp4"}
    packed = write_safetensors(folder.with_name("packed"), tensors, config)
    for tp in (1, 2):
        assert all(load.percent_whole < 5 for load in assert_same_parameters(packed, tp))


def test_a_model_that_is_quantised_as_it_loads_gets_every_tensor_whole(folder):
    loads = assert_same_parameters(write_hf(folder, LLAMA), engine={"quantization": "fp8"})
    assert loads == [Load(stored_bytes(folder), 100)] * 2


@pytest.mark.parametrize(
    ("family", "tp", "engine"),
    [
        ("llama", 2, {"pipeline_parallel_size": 2}),
        ("qwen3_moe", 1, {"pipeline_parallel_size": 2}),
        ("qwen3_moe", 2, {"enable_expert_parallel": True}),
        ("mixtral", 2, {"enable_expert_parallel": True, "enable_ep_weight_filter": True}),
        ("deepseek_v3", 2, {"enable_expert_parallel": True} | MTP),
        ("qwen3", 2, {"runner": "pooling", "convert": "embed"}),
        ("llama", 2, {"data_parallel_size": 2}),
        ("qwen3_moe", 1, {"data_parallel_size": 2}),
        ("qwen3_moe", 2, {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=[
        "tp and pp",
        "pp",
        "experts",
        "filtered experts",
        "draft",
        "pooling",
        "dp",
        "dp within experts",
        "dp and experts",
    ],
)
def test_a_way_to_run(family, tp, engine, folder):
    loads = assert_same_parameters(write_family(family, folder), tp, engine)
    assert all(load.percent_whole == 0 for load in loads)
    if "pipeline_parallel_size" in engine:
        assert all(load.bytes_read < stored_bytes(folder) for load in loads)


@pytest.mark.parametrize(
    "engine",
    [{}, {"enable_expert_parallel": True}],
    ids=["tp", "experts"],
)
def test_a_second_start_places_most_experts_from_the_cache(engine, folder, tmp_path):
    request = {"engine": engine, "cache": tmp_path / "cache"}
    first = assert_same_parameters(write_many_experts(folder), **request)
    assert [load.from_cache for load in first] == [0, 0]
    # The notes say where weights go, and hold none.
    second = assert_same_parameters(write_many_experts(tmp_path / "tuned"), **request)
    share = 0.25 if engine else 0.9  # The loader also gets those before a rank's first own.
    assert all(load.from_cache > share * 3 * EXPERTS * EXPERT_LAYERS for load in second)
    assert [load.bytes_read for load in second] == [load.bytes_read for load in first]


def test_the_keys_of_load_into_are_taken(folder, tmp_path):
    extra = {"staging": "8MiB", "threads": 2, "io": "buffered", "exchange": "always", "timeout": 60}
    extra |= {"dtype": "bf16", "keep_fp32": ["norm"], "device": "cpu", "tp": 2, "uneven": False}
    extra |= {"model": "llama", "verify": True, "allow_overflow": False}
    assert_same_parameters(write_hf(folder, LLAMA), extra=extra | {"trace": tmp_path / "trace"})
    assert "traceEvents" in (tmp_path / "trace").read_text()


def write_config_alone(folder, source):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


def test_the_path_key_is_for_the_served_model_and_not_for_another_draft(folder, tmp_path):
    negated = {name: -each for name, each in LLAMA.hf_tensors().items()}
    draft = write_safetensors(tmp_path / "draft", negated, LLAMA.hf_config())
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 1}
    loads = assert_same_parameters(
        write_hf(folder, LLAMA),
        engine={"speculative_config": speculation},
        ours=write_config_alone(tmp_path / "name", folder),
        extra={"path": folder},
    )
    assert len(loads) == 4


def test_the_path_key_is_for_a_draft_within_the_checkpoint(folder, tmp_path):
    name = write_config_alone(tmp_path / "name", write_family("deepseek_v3", folder))
    assert len(assert_same_parameters(folder, engine=MTP, ours=name, extra={"path": folder})) == 4


def test_the_path_key_takes_an_address(folder, tmp_path):
    name = write_config_alone(tmp_path / "name", write_hf(folder, LLAMA, files=2))
    with WebServer(folder) as server:
        assert_same_parameters(folder, ours=name, extra={"path": server.url + "/?sig=1"})


def test_model_weights_may_be_in_a_bucket(folder, tmp_path):
    require_s3_server()
    name = write_config_alone(tmp_path / "name", write_hf(folder, LLAMA, files=2))
    with s3_server(tmp_path) as s3:
        address = s3.upload(folder, "some run")
        assert_same_parameters(folder, ours=name, model_weights=address, variables=s3.variables())


def test_with_no_recording_every_tensor_is_read_once_and_whole(folder):
    extra = {"record": False, "staging": "1MiB", "threads": 2, "enable_weights_track": True}
    for load in assert_same_parameters(write_hf(folder, LLAMA, files=3), extra=extra):
        assert load == Load(stored_bytes(folder), 100)


def test_numbered_files_with_no_index_are_each_read_once(folder):
    (write_hf(folder, LLAMA, files=3) / "model.safetensors.index.json").unlink()
    loads = assert_same_parameters(folder, extra={"record": False})
    assert loads == [Load(stored_bytes(folder), 100)] * 2


def test_one_rank_reads_the_weights_outside_a_load(folder):
    loads = assert_same_parameters(write_hf(folder, LLAMA), iterates=True)
    assert sorted(load.percent_whole for load in loads) == [0, 0, 100]


def test_an_overlay(folder, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    tensors = LLAMA.hf_tensors()
    overlay = write_safetensors(tmp_path / "overlay", {name: tensors[name]})
    base = write_safetensors(tmp_path / "base", tensors | {name: -tensors[name]}, LLAMA.hf_config())
    assert_same_parameters(write_hf(folder, LLAMA), ours=base, extra={"overlay": overlay})


def test_secondary_weights(folder, tmp_path):
    tensors = LLAMA.hf_tensors()
    (other := tmp_path / "other").mkdir()
    save_file({"weight": tensors.pop("lm_head.weight")}, other / "head.safetensors")
    write_safetensors(folder, tensors, LLAMA.hf_config())
    source = {
        "model_or_path": other,
        "prefix": "lm_head.",
    }
    source["allow_patterns_overrides"] = ["head.safetensors"]
    assert_same_parameters(folder, secondary=source)


@pytest.mark.parametrize("form", ["megatron", "dcp", "saved", "bin"])
def test_another_format(form, folder, tmp_path):
    other = write_other_format(form, write_hf(folder, LLAMA), tmp_path / "other")
    extra = {"verify": form == "saved"}
    assert all(
        e.percent_whole == 0 for e in assert_same_parameters(folder, ours=other, extra=extra)
    )


def test_mistrals_own_format_is_handed_over_as_it_is(folder):
    write_hf(folder, LLAMA)
    config = LLAMA.hf_config() | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "params.json").write_text(json.dumps(LLAMA.meta_params()))
    save_file(LLAMA.meta_tensors(), folder / "consolidated.safetensors")
    assert_same_parameters(folder, engine={"config_format": "hf"})


def test_files_that_tpload_refuses_go_to_vllms_reader(folder):
    index = write_hf(folder, LLAMA, files=2) / "model.safetensors.index.json"
    listed = json.loads(index.read_text())
    listed["weight_map"]["absent"] = listed["weight_map"]["lm_head.weight"]
    index.write_text(json.dumps(listed))
    ranks, log = ask("vllm", "parameters", folder=folder, engine={"tensor_parallel_size": 2})
    assert [rank["different"] for rank in ranks] == [[], []]
    assert re.search("vLLM's own reader: .*absent", log)


def test_numbered_files_beside_an_index_are_found_by_a_pattern(folder, tmp_path):
    negated = {name: -each for name, each in LLAMA.hf_tensors().items()}
    other = write_safetensors(tmp_path / "other", negated, files=3)
    source = {"model_or_path": other, "allow_patterns_overrides": ["*.safetensors"]}
    assert_same_parameters(write_hf(folder, LLAMA), secondary=source)


def test_one_of_several_numbered_files_goes_to_vllms_reader(folder, tmp_path):
    negated = {name: -each for name, each in LLAMA.hf_tensors().items()}
    other = write_safetensors(tmp_path / "other", negated, files=2)
    source = {"model_or_path": other, "allow_patterns_overrides": ["model-00002-*.safetensors"]}
    request = {"folder": write_hf(folder, LLAMA), "engine": {}, "secondary": source}
    [rank], log = ask("vllm", "parameters", **request)
    assert rank["different"] == []
    assert re.search("vLLM's own reader: .*only some of the numbered files", log)


def test_a_missing_tensor_is_an_error(folder, tmp_path):
    tensors = LLAMA.hf_tensors()
    del tensors["model.norm.weight"]
    short = write_safetensors(tmp_path / "short", tensors, LLAMA.hf_config())
    with pytest.raises(EngineError, match=r"not initialized from checkpoint.*model\.norm\.weight"):
        assert_same_parameters(write_hf(folder, LLAMA), ours=short)


def test_the_comparison_sees_one_changed_element(folder, tmp_path):
    tensors = LLAMA.hf_tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][3, -1] += 1
    changed = write_safetensors(tmp_path / "changed", tensors, LLAMA.hf_config())
    with pytest.raises(AssertionError, match="down_proj"):
        assert_same_parameters(write_hf(folder, LLAMA), ours=changed)


def download(model_id):
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(
            model_id, allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot download {model_id}: {type(error).__name__}")


@pytest.mark.parametrize(
    ("model", "tp", "reload_mode"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3, "auto"),  # It has 9 heads.
        ("qwen3", 2, "layerwise"),
        ("gpt2", 2, "auto"),
        ("gpt_neox", 2, "direct"),
    ],
)
def test_an_engine_generates_the_same_tokens(model, tp, reload_mode, folder, tmp_path):
    folder = Path(download(model)) if "/" in model else write_runnable(model, folder)
    tensors = {name: t.flip(0) if "mlp" in name else t for name, t in read_hf(folder).items()}
    config = json.loads((folder / "config.json").read_text())
    request = {
        "folder": folder,
        "next_folder": write_safetensors(tmp_path / "next", tensors, config),
        "reload_mode": reload_mode,
        "tp": tp,
    }
    [expected], _ = ask("vllm", "tokens", load_format="auto", **request)
    with WebServer(request["next_folder"]) as server:
        request |= {"next_folder": server.url + "/"} if model == "gpt2" else {}
        [found], log = ask("vllm", "tokens", load_format="tpload", **request)
    assert bool(server.log) == (model == "gpt2")
    assert found == expected
    assert found["stayed"]
    assert found["first"] != found["reloaded"]
    assert len(loads_in(log)) == 2 * tp


def test_the_benchmark_runs(tmp_path):
    options = ["--tiny", "--repeats", 1, "--workloads", "experts", "--scratch", tmp_path]
    slow = ["default, threads", "default, eager", "default, prefetch", "runai_streamer"]
    output = engine_process.run_with(
        "vllm", ROOT / "bench" / "engines.py", *options, "--without", *slow
    )
    for contender in ("tpload", "default", "sharded_state, converted"):
        assert len(re.findall(rf"\n  {contender}  +\d", output)) == 2
    assert re.search("instanttensor +not run: .*GPU", output)
