"""hf://, on a mock of the Hub and its file servers; and on the Hub itself."""

import collections
import json
import os
import shutil
import sys

import pytest
import torch
import transformers

import tpload
from support.bits import assert_ranks_hold
from support.command import execute, run
from support.every_format import MODEL
from support.inspection import facts_of
from support.loading import try_load
from support.reference import slices

COMMIT = "0123456789abcdef" * 2 + "01234567"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USERS_VARIABLES = dict(os.environ)


class Hub:
    """It has one private model, org/name, and sends for its weights to another host."""

    def __init__(self, serve, checkpoint):
        self.checkpoint, self.signature = checkpoint, "hush-1"
        self.front, self.files = serve(self.resolve), serve(self.send)

    def resolve(self, exchange):
        path = exchange.asked.path
        if exchange.headers["Authorization"] != "Bearer hf_hush":
            return exchange.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if path.removeprefix("/api/models/org/name/revision/") in ("main", "refs/pr/1", COMMIT):
            files = [each for each in self.checkpoint.rglob("*") if each.is_file()]
            names = [{"rfilename": str(each.relative_to(self.checkpoint))} for each in files]
            return exchange.answer(200, json.dumps({"sha": COMMIT, "siblings": names}))
        if not path.startswith(start := f"/org/name/resolve/{COMMIT}/"):
            return exchange.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        name = "/checkpoint/" + path.removeprefix(start)
        if not name.endswith(".safetensors"):
            return exchange.send_file(name)
        return exchange.answer(302, "", {"Location": f"{self.files.url}{name}?s={self.signature}"})

    def send(self, exchange):
        is_valid = exchange.asked.query == {"s": self.signature}
        return exchange.send_file() if is_valid else exchange.answer(403)


def python_says(script, environment):
    return execute([sys.executable, "-c", script], environment, 600).succeeded().stdout


@pytest.fixture
def hub(serve, checkpoint, monkeypatch, tmp_path):
    mock = Hub(serve, checkpoint)
    monkeypatch.setenv("HF_ENDPOINT", mock.front.url + "/")
    monkeypatch.setenv("HF_TOKEN", "hf_hush\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return mock


def test_the_job_looks_each_thing_up_once(hub, load, tmp_path):
    loaded = load("hf://org/name", ranks=3)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 3))
    assert set(collections.Counter(each.path for each in hub.front.log).values()) == {1}
    assert not any(each.headers["Authorization"] for each in hub.files.log)
    assert not (tmp_path / "home").exists()


def test_an_address_that_expires_is_resolved_again(hub, load):
    def expire_after_the_headers(exchange):
        if exchange.is_for_weights:
            hub.signature = "hush-2"
        hub.send(exchange)

    hub.files.respond = expire_after_the_headers
    loaded = load("hf://org/name", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 2))


def test_revisions_folders_and_files(hub, checkpoint, tmp_path):
    shutil.copytree(shutil.copytree(checkpoint, tmp_path / "copy"), checkpoint / "sub")
    for tail, folder in [
        ("@refs/pr/1", ""),
        ("@refs%2Fpr%2F1/sub/", "/sub"),
        (f"@{COMMIT}/sub/model.safetensors.index.json", "/sub"),
    ]:
        assert facts_of("hf://org/name" + tail)["path"] == f"hf://org/name@{COMMIT}{folder}"
    run("inspect", "hf://org/name@v2").failed(1, "hf://org/name@v2", "RevisionNotFound")
    run("inspect", "hf://org/name/absent").failed(1, "/absent", "not in this revision")
    run("inspect", "hf://").failed(2, "hf://org/name")


def test_the_token(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("HF_TOKEN_PATH")
    try_load("hf://org/name", ranks=2).failed(1, "hf://org/name", "GatedRepo", "HF_TOKEN")
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text("hf_hush\n")
    run("inspect", "hf://org/name").succeeded()
    hub.files.respond = lambda it: it.answer(403)
    assert "hush" not in run("inspect", "hf://org/name").failed(1, "model-00001")


def test_offline_it_takes_the_cache(hub, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run("inspect", "hf://org/name").failed(1, "HF_HUB_OFFLINE is set")
    cached = tmp_path / "home" / "hub" / "models--org--name"
    snapshot = shutil.copytree(checkpoint, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    assert facts_of("hf://org/name")["path"] == str(snapshot)
    assert hub.front.log == []


def test_from_pretrained_reads_one_commit(hub):
    model = tpload.from_pretrained("hf://org/name", revision="refs/pr/1")
    assert model.name_or_path == f"hf://org/name@{COMMIT}"
    assert_ranks_hold([model.state_dict()], [MODEL.hf_tensors()])
    assert sum(each.path.startswith("/api/") for each in hub.front.log) == 1


def test_from_pretrained_fetches_a_models_own_code(hub, checkpoint):
    (checkpoint / "mine.py").write_text(
        "import transformers\nclass Mine(transformers.LlamaForCausalLM): pass\n"
    )
    own = {"architectures": ["Mine"], "auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    (checkpoint / "config.json").write_text(json.dumps(MODEL.hf_config() | own))
    call = "tpload.from_pretrained('hf://org/name', trust_remote_code=True)"
    assert "Mine" in python_says(f"import tpload; print(type({call}))", os.environ)


@pytest.mark.long
def test_the_hub_itself_with_no_weights_on_disk(monkeypatch, tmp_path):
    for name, value in USERS_VARIABLES.items():
        monkeypatch.setenv(name, value)
    try:
        expected = transformers.AutoModelForCausalLM.from_pretrained(REAL)
    except OSError as error:
        pytest.skip(f"cannot download {REAL}: {type(error).__name__}")
    tokens = [[464, 3290, 318, 257]]
    generate = f"generate(torch.tensor({tokens}), max_new_tokens=8, do_sample=False).tolist()"
    script = f"import torch, tpload; print(tpload.from_pretrained('hf://{REAL}').{generate})"
    homes = dict.fromkeys(["HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"], str(tmp_path))
    said = python_says(script, os.environ | homes)
    wanted = expected.generate(torch.tensor(tokens), max_new_tokens=8, do_sample=False)
    assert str(wanted.tolist()) in said
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6
