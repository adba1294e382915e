"""`tpload reshard` writes what torch slicing gives, in formats that their own readers open."""

import json
import math
import zipfile

import pytest
import torch

from support.bits import assert_ranks_hold, assert_same_bits, byte_count
from support.checkpoints import (
    meta_shards,
    write_hf,
    write_meta,
    write_meta_shards,
    write_safetensors,
)
from support.command import WARNING, run
from support.digests import digests_of
from support.models import Gpt2, Llama, random_tensors
from support.reference import slices
from support.resharding import contents, logits, manifest_of, read_hf, reshard, verify
from support.saved import read_ranks

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read_meta(folder):
    paths = sorted(folder.glob("consolidated.*.pth"))
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
    return [torch.load(path, weights_only=True) for path in paths]


def meta_ffn(params):
    size = int(params.get("ffn_dim_multiplier", 1) * int(2 * 4 * params["dim"] / 3))
    return -(-size // params["multiple_of"]) * params["multiple_of"]


@pytest.mark.parametrize("tied", [False, True])
def test_chain_of_formats_returns_the_original(folder, tmp_path, tied):
    model = Llama(tied=tied)
    write_hf(folder, model, files=3)
    (folder / "tokenizer.json").write_text("{}")
    before = contents(folder)
    four = reshard(folder, tmp_path / "four", "--tp", 4)
    three = reshard(four, tmp_path / "three", "--tp", 3, "--layout", "native", ranks=2)
    meta = reshard(three, tmp_path / "meta", "--to", "meta", "--tp", 2)
    back = reshard(meta, tmp_path / "back", "--to", "hf")

    assert_ranks_hold(read_ranks(four), slices(model.hf_tensors(), model, 4))
    assert_ranks_hold(read_ranks(three), slices(model.hf_tensors(), model, 3))
    assert [len(shard) for shard in read_meta(meta)] == [len(Llama().meta_tensors())] * 2
    assert_ranks_hold([read_hf(back)], [model.hf_tensors()])
    assert json.loads((back / "config.json").read_text()) == model.hf_config()
    assert (back / "tokenizer.json").read_text() == "{}"
    assert torch.equal(logits(back), logits(folder))
    assert verify(folder, meta)["ok"]
    assert contents(folder) == before


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.", "model."])
def test_hugging_face_folder_has_the_names_that_transformers_reads(folder, tmp_path, wrapper):
    model = Llama(layers=1)
    wrapped = {wrapper + name: tensor for name, tensor in model.hf_tensors().items()}
    write_safetensors(folder, wrapped, model.hf_config())
    out = reshard(folder, tmp_path / "out", "--to", "hf")
    assert_ranks_hold([read_hf(out)], [model.hf_tensors()])


def test_hugging_face_folder_may_lack_the_base_prefix(folder, tmp_path):
    bare = {name.removeprefix("transformer."): t for name, t in Gpt2().hf_tensors().items()}
    write_safetensors(folder, bare, Gpt2().hf_config())
    assert_ranks_hold([read_hf(reshard(folder, tmp_path / "out", "--to", "hf"))], [bare])


def test_meta_files_lose_a_wrapper(folder, tmp_path):
    model = Llama(layers=1)
    wrapped = {f"llma.{name}": tensor for name, tensor in model.meta_tensors().items()}
    write_meta_shards(folder, [wrapped], model.meta_params())
    out = reshard(folder, tmp_path / "out", "--to", "meta")
    assert_ranks_hold(read_meta(out), [model.meta_tensors()])


def test_meta_files_hold_metas_row_order(folder, tmp_path):
    model = Llama()
    tensors = model.hf_tensors()
    shards = read_meta(
        reshard(write_hf(folder, model), tmp_path / "out", "--to", "meta", "--tp", 2)
    )
    for meta, hf, heads in [("wq", "q_proj", model.heads), ("wk", "k_proj", model.kv_heads)]:
        paired = torch.cat([shard[f"layers.1.attention.{meta}.weight"] for shard in shards])
        halved = paired.view(heads, -1, 2, model.hidden).transpose(1, 2).reshape(paired.shape)
        assert_same_bits(halved, tensors[f"model.layers.1.self_attn.{hf}.weight"], meta)


def test_meta_to_meta_changes_the_shard_count(folder, tmp_path):
    model = Llama(vocabulary=48)
    write_meta(folder, model, 2, embedding_axis=1)
    out = reshard(folder, tmp_path / "out", "--to", "meta", "--tp", 3, ranks=2)
    assert_ranks_hold(read_meta(out), meta_shards(model, 3))
    assert json.loads((out / "params.json").read_text()) == model.meta_params()
    mapped = torch.load(out / "consolidated.02.pth", weights_only=True, mmap=True)
    assert_ranks_hold([mapped], meta_shards(model, 3)[2:])


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Llama(ffn_multiple=256), {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}),
        (Llama(ffn_multiple=100), {"rms_norm_eps": 0.01, "rope_parameters": {"rope_theta": 77.0}}),
        (Llama(), {"model_type": "mistral", "sliding_window": 8}),
    ],
)
def test_params_json_alone_gives_the_same_logits(folder, tmp_path, model, settings):
    config = model.hf_config() | {"max_position_embeddings": 131072} | settings
    write_safetensors(folder, model.hf_tensors(), config)
    meta = reshard(folder, tmp_path / "meta", "--to", "meta")
    params = json.loads((meta / "params.json").read_text())
    assert (params.get("hidden_dim") or meta_ffn(params)) == model.ffn
    (meta / "config.json").unlink()
    assert torch.equal(logits(reshard(meta, tmp_path / "back", "--to", "hf")), logits(folder))


def test_meta_warns_of_what_params_json_cannot_say(folder, tmp_path):
    config = Llama().hf_config() | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    write_safetensors(folder, Llama().hf_tensors(), config)
    outcome = run("reshard", folder, tmp_path / "meta", "--to", "meta").succeeded()
    assert WARNING + "params.json cannot express this model's rope_scaling" in outcome.stderr
    back = reshard(tmp_path / "meta", tmp_path / "back", "--to", "hf")
    assert json.loads((back / "config.json").read_text()) == config


@pytest.mark.long
def test_meta_files_of_many_tensors_open_in_torch_and_here(folder, tmp_path):
    model = Llama(layers=1)
    extras = {f"extra.{i}": torch.tensor([i]) for i in range(50_000)}
    write_safetensors(folder, model.hf_tensors() | extras, model.hf_config())
    out = reshard(folder, tmp_path / "out", "--to", "meta")
    [shard] = read_meta(out)
    assert [shard[name].item() for name in extras] == list(range(50_000))
    assert verify(folder, out)["ok"]


@pytest.mark.long
def test_more_shards_than_an_index_may_list_are_refused(folder, tmp_path):
    write_safetensors(folder, {f"t{i}": torch.ones(1) for i in range(50_001)})
    outcome = run("reshard", folder, tmp_path / "out", "--to", "hf", "--max-shard-size", 4)
    outcome.failed(1, "index.json: would not load again", "50000 files", "larger shards")
    assert not (tmp_path / "out").exists()


def test_meta_files_hold_any_dtype(folder, tmp_path):
    model = Llama(layers=1)
    dtypes = [torch.bool, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.complex64]
    extras = {f"extra.{i}": torch.arange(7).to(dtype) for i, dtype in enumerate(dtypes)}
    extras |= {"extra.scalar": torch.tensor(3), "extra.empty": torch.zeros(0, 3, dtype=torch.int8)}
    write_safetensors(folder, model.hf_tensors() | extras, model.hf_config())
    [shard] = read_meta(reshard(folder, tmp_path / "out", "--to", "meta"))
    assert_ranks_hold([{name: shard[name] for name in extras}], [extras])


@pytest.mark.parametrize(
    ("model", "tp", "dp", "processes"),
    [
        pytest.param(Llama(kv_heads=1, tied=True), 4, 1, 3, id="repeated kv head"),
        pytest.param(Llama(heads=20, kv_heads=10), 3, 1, 1, id="uneven"),
        pytest.param(Llama(vocabulary=5), 12, 1, 1, id="ranks of nothing but padding"),
        pytest.param(Gpt2(), 4, 1, 3, id="fused columns"),
        pytest.param(Gpt2(head_dim=32, layers=1), 3, 2, 1, id="larger than the staging"),
        pytest.param(Llama(), 1, 1, 2, id="more processes than files"),
        pytest.param(Llama(layers=1, heads=6, kv_heads=3), 3, 90, 1, id="several passes"),
    ],
)
def test_ranks_hold_torchs_slices(folder, tmp_path, model, tp, dp, processes):
    options = ("--tp", tp, "--dp", dp, "--uneven", "--staging", "1MiB")
    out = reshard(write_hf(folder, model), tmp_path / "out", *options, ranks=processes)
    assert_ranks_hold(read_ranks(out), slices(model.hf_tensors(), model, tp, dp))
    assert manifest_of(out)["digests"] == digests_of(model.hf_tensors())
    assert verify(out, "--strict")["ok"]


@pytest.mark.parametrize(
    "options", [("--pp", 2), ("--layout", "vllm"), ("--dtype", "fp16", "--keep-fp32", "norm")]
)
def test_reshard_writes_the_bytes_that_load_saves(load, folder, tmp_path, options):
    loaded = load(write_hf(folder, Llama(tied=True)), *options, ranks=2)
    tp = 1 if "--pp" in options else 2
    out = reshard(folder, tmp_path / "out", "--tp", tp, *options)
    assert contents(out) == contents(loaded.folder)


def test_stages_follow_a_device_map(folder, tmp_path):
    model = Llama(layers=3)
    stages = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": 1}
    stages |= dict.fromkeys(["model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], 1)
    (tmp_path / "map.json").write_text(json.dumps(stages))
    out = reshard(write_hf(folder, model), tmp_path / "out", "--device-map", tmp_path / "map.json")
    first = ("model.embed_tokens.", "model.layers.0.")
    expected = [
        {name: t for name, t in model.hf_tensors().items() if name.startswith(first) == is_first}
        for is_first in (True, False)
    ]
    assert_ranks_hold(read_ranks(out), expected)


def test_hugging_face_shards_index_and_dtype(folder, tmp_path):
    model, limit = Llama(), 40_000
    options = ("--to", "hf", "--max-shard-size", "40KB", "--dtype", "fp32")
    out = reshard(write_hf(folder, model), tmp_path / "out", *options, ranks=2)
    expected = {name: tensor.float() for name, tensor in model.hf_tensors().items()}
    assert_ranks_hold([read_hf(out)], [expected])

    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == byte_count(expected)
    for path in out.glob("*.safetensors"):
        held = {name: expected[name] for name, f in index["weight_map"].items() if f == path.name}
        assert len(held) == 1 or 0 < byte_count(held) <= limit
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float32"
    assert torch.equal(logits(out), logits(folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rewritten_config_keeps_numbers_that_are_not_finite(folder, tmp_path, encoding):
    kept = {"time_step_limit": [0.0, math.inf], "odd": [-math.inf, math.nan, "NaN to Infinity"]}
    write_hf(folder, Llama())
    (folder / "config.json").write_text(json.dumps(Llama().hf_config() | kept), encoding)
    out = reshard(folder, tmp_path / "out", "--to", "hf", "--dtype", "fp32")
    config = json.loads((out / "config.json").read_text())
    assert config["torch_dtype"] == "float32"
    assert json.dumps({key: config[key] for key in kept}) == json.dumps(kept)


@pytest.mark.parametrize("to", ["ranks", "hf", "meta"])
def test_config_that_chose_a_file_of_the_source(folder, tmp_path, to):
    config = Llama().hf_config() | {"transformers_weights": "chosen.safetensors"}
    write_safetensors(folder, Llama().hf_tensors(), config)
    (folder / "model.safetensors").rename(folder / "chosen.safetensors")
    assert verify(folder, reshard(folder, tmp_path / "out", "--to", to))["ok"]


def test_memory_stays_within_the_staging(folder, tmp_path):
    def peak_rss(name, shapes):
        tensors = random_tensors(shapes, torch.float32)
        report, out = tmp_path / f"{name}.json", tmp_path / name
        write_safetensors(folder / name, tensors)
        reshard(folder / name, out, "--to", "hf", "--staging", "1MiB", "--report", report)
        assert_ranks_hold([read_hf(out)], [tensors])
        return json.loads(report.read_text())["ranks"][0]["peak_rss"]

    idle = peak_rss("idle", {"one": (1,)})
    assert peak_rss("large", {"long_rows": (2, 3_000_001), "tall": (4001, 1000)}) < idle + (4 << 20)
    peak_rss("many", {f"small.{i}": (i % 7, 3) for i in range(1500)})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--to", "gguf"), ["--to", "ranks, hf, meta"]),
        (("--max-shard-size", "1GB"), ["--to hf"]),
        (("--to", "hf", "--max-shard-size", "big"), ["--max-shard-size"]),
    ],
)
def test_impossible_request_writes_nothing(folder, tmp_path, options, words):
    run("reshard", write_hf(folder, Llama()), tmp_path / "out", *options).failed(2, *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_real_gpt2_survives_four_ranks(tmp_path):
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    try:
        source = snapshot_download(
            "openai-community/gpt2", allow_patterns=["model.safetensors", "config.json"]
        )
    except OSError as error:
        pytest.skip(f"gpt2 cannot be downloaded: {error}")
    four = reshard(source, tmp_path / "four", "--tp", 4)
    back = reshard(four, tmp_path / "back", "--to", "hf")
    original = load_file(f"{source}/model.safetensors")
    weights = {name: t for name, t in original.items() if not name.endswith(".attn.bias")}
    assert len(weights["wte.weight"]) == 50257
    assert_ranks_hold([read_hf(back)], [weights])
    assert torch.equal(logits(back), logits(source))
