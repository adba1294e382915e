"""Folders on a server that cannot list them; what is fetched; and what stays secret."""

import base64
import collections
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import tpload
from support import devices
from support.adapters import factors, product_of, write_adapter
from support.bits import assert_ranks_hold, byte_count
from support.checkpoints import write_hf, write_meta, write_safetensors
from support.command import BUILD, run
from support.every_format import FORMATS, MODEL, write_format
from support.inspection import facts_of
from support.loading import try_load
from support.models import Llama
from support.programs import output_of
from support.reference import slices
from support.same_model import assert_same_model
from support.web_server import WebServer

LARGE = Llama(heads=24, kv_heads=12, head_dim=32, vocabulary=6000, layers=1)


def assert_loads(address, **options):
    assert_ranks_hold([dict(tpload.load(address, device="cpu", **options))], [MODEL.hf_tensors()])


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_by_its_usual_names(form, serve, load, folder):
    options, tensors = write_format(form, folder)
    loaded = load(serve().url + "/checkpoint/", *options, ranks=2)
    assert_ranks_hold(loaded.ranks, slices(tensors, MODEL, 2))


def test_a_saved_folder_and_damage_to_it(serve, load, checkpoint, tmp_path):
    saved = load(checkpoint, ranks=2).folder
    address = f"{serve().url}/{saved.relative_to(tmp_path)}"
    assert_loads(address, verify=True)
    damaged = saved / "model-rank-1-part-0.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-20000] + bytes(20000))
    run("verify", address).failed(1, damaged.name)


def test_one_file_under_any_name(serve, folder):
    (write_hf(folder, MODEL) / "model.safetensors").rename(folder / "my model+1.safetensors")
    url = serve().url
    for name in ["my model+1", "my%20model%2B1"]:
        assert_loads(f"{url}/checkpoint/{name}.safetensors")


def test_a_gap_among_numbered_files_is_named(serve, folder):
    (write_meta(folder, MODEL, 4) / "consolidated.01.pth").unlink()
    run("inspect", serve().url + "/checkpoint").failed(1, "consolidated.01.pth")


def test_one_part_without_its_index_is_not_taken_for_the_whole(serve, checkpoint):
    (checkpoint / "model.safetensors.index.json").unlink()
    first = serve().url + "/checkpoint/model-00001-of-00003.safetensors"
    run("inspect", first).failed(1, "model-00002-of-00003")


def test_an_adapter(serve, checkpoint, tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    lora = factors(module, (MODEL.hidden, MODEL.hidden))
    write_adapter(tmp_path / "lora", lora)
    url = serve().url
    weights = tpload.load(f"{url}/checkpoint", adapter=f"{url}/lora/?sig=1", device="cpu")
    expected = MODEL.hf_tensors()
    merged = expected[f"{module}.weight"].float() + product_of(lora, module)
    assert_ranks_hold([dict(weights)], [expected | {f"{module}.weight": merged.to(MODEL.dtype)}])


def test_from_pretrained(serve, checkpoint):
    model = tpload.from_pretrained(serve().url + "/?sig=hush", subfolder="checkpoint")
    assert "hush" not in model.name_or_path
    model.config.name_or_path = str(checkpoint)
    model.name_or_path = str(checkpoint)
    assert_same_model(model, transformers.AutoModelForCausalLM.from_pretrained(checkpoint))


def test_from_pretrained_drops_no_adapter_and_no_keyword(serve, checkpoint):
    address = serve().url + "/checkpoint"
    with pytest.raises(tpload.RequestError, match="cannot honour token for an address"):
        tpload.from_pretrained(address, token="mine")
    (checkpoint / "adapter_config.json").write_text("{}")
    with pytest.raises(tpload.RequestError, match="holds an adapter"):
        tpload.from_pretrained(address)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    write_hf(root / "hf", LARGE, files=2)
    write_meta(root / "meta", LARGE, 2)
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("form", "ranks", "options", "device"),
    [
        ("hf", 3, [], "cpu"),
        ("hf", 4, ["--tp", 2, "--dp", 2, "--io", "cached"], "cpu"),
        ("hf", 3, ["--tp", 1, "--dp", 3, "--staging", "4MiB"], "cpu"),
        ("meta", 3, [], "cpu"),
        ("hf", 2, [], "stand-in"),
    ],
)
def test_the_job_fetches_each_byte_once(form, ranks, options, device, large):
    device = devices.CPU if device == "cpu" else devices.stand_in()
    with WebServer(large) as server:
        try_load(f"{server.url}/{form}/", *options, ranks=ranks, device=device).succeeded()
    assert 1 <= server.bytes_sent / byte_count(LARGE.hf_tensors()) <= 1.02
    asked = collections.Counter((each.path, each.headers["Range"]) for each in server.log)
    assert [each for each, count in asked.items() if count > 1] == []


@pytest.mark.parametrize("command", ["inspect", "plan"])
def test_headers_alone_take_one_request_each(command, large):
    with WebServer(large) as server:
        run(command, server.url + "/hf/").succeeded()
    assert sum(each.path.endswith("-of-00002.safetensors") for each in server.log) == 2
    assert server.bytes_sent < 200_000


def test_a_signature_and_a_password_are_sent_and_never_shown(serve, checkpoint, load, tmp_path):
    login = "Basic " + base64.b64encode(b"me:hush@1").decode()

    def respond(exchange):
        is_known = exchange.headers["Authorization"] == login
        if is_known and exchange.asked.query == {"sig": "hush+2"}:
            return exchange.send_file()
        return exchange.answer(403)

    url = serve(respond).url.replace("//", "//me:hush%401@")
    address = url + "/checkpoint/?sig=hush%2B2"
    loaded = load(address, "--trace", tmp_path / "trace.json", ranks=2)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 2))
    written = [tmp_path / "trace.json", *loaded.folder.parent.rglob("*.*")]
    assert not any(b"hush" in path.read_bytes() for path in written)
    outcomes = [
        loaded.outcome,
        run("inspect", address, "--json").succeeded(),
        run("plan", address, "--json").succeeded(),
        run("verify", address, address, "--json").succeeded(),
    ]
    for failed in [
        run("doctor", address + "x"),
        try_load(address + "x", ranks=2),
        try_load(checkpoint, "--overlay", address + "x"),
        try_load(checkpoint, ranks=2, rank_arguments=lambda rank: ["--overlay", address] * rank),
        run("inspect", "s3://key:hush@bucket/model"),
    ]:
        assert failed.status != 0
        outcomes.append(failed)
    assert not any("hush" in each.stdout + each.stderr for each in outcomes)


def test_no_secret_follows_a_redirect_to_another_host(serve, checkpoint):
    other = serve()
    first = serve(lambda it: it.answer(302, headers={"Location": other.url + it.asked.path}))
    assert_loads(first.url.replace("//", "//me:hush@") + "/checkpoint/?sig=hush")
    assert all(each.headers["Authorization"] and each.query for each in first.log)
    assert not any(each.headers["Authorization"] or each.query for each in other.log)


@pytest.mark.parametrize("name", ["../x", "/x", "%2e%2e/x", "..%2Fx", "a%5C..%5C..%5Cx"])
def test_an_index_cannot_lead_out_of_its_folder(name, serve, folder):
    folder.mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    server = serve()
    assert "folder" in run("inspect", server.url + "/checkpoint/").failed(1)
    assert not any(each.path.endswith("x") for each in server.log)


def test_a_name_in_an_index_is_no_query(serve, folder):
    write_safetensors(folder, {"w": torch.ones(2)})
    (folder / "model.safetensors").rename(folder / "a?b#c")
    index = {"weight_map": {"w": "a?b#c"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert tpload.load(serve().url + "/checkpoint/", device="cpu")["w"].tolist() == [1, 1]


@pytest.fixture
def certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    path = tmp_path / "site.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    command += " -subj /CN=site -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


def test_tls_is_verified_against_the_sites_ca(serve, checkpoint, certificate, monkeypatch):
    address = serve(certificate=certificate).url + "/checkpoint/"
    run("inspect", address).failed(1, "certificate", "SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert_loads(address)
    run("inspect", address.replace("127.0.0.1", "localhost")).failed(1, "check the host's name")


def test_https_does_not_fall_to_http(serve, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    plain = serve()
    secure = serve(lambda it: it.answer(302, "", {"Location": plain.url}), certificate=certificate)
    run("inspect", secure.url + "/checkpoint/").failed(1, "not encrypted")
    assert plain.log == []


def test_a_proxy(serve, checkpoint, monkeypatch):
    origin, proxy = serve(), serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    assert facts_of(origin.url + "/checkpoint/")["architecture"] == "llama"
    assert proxy.log
    assert not origin.log


def test_a_forked_child_has_connections_of_its_own(serve, checkpoint):
    ports = []
    server = serve(lambda it: (ports.append(it.client_address[1]), it.send_file()))
    script = """import os, sys, tpload, urllib.request
tpload.inspect(sys.argv[1] + "/checkpoint/")
urllib.request.urlopen(urllib.request.Request(sys.argv[2], headers={"Range": "bytes=5-6"}))
if os.fork() == 0:
    tpload.inspect(sys.argv[1] + "/checkpoint/")
    os._exit(0)
assert os.wait()[1] == 0"""
    output_of(sys.executable, "-c", script, server.url, server.url + "/checkpoint/config.json")
    fork = next(i for i, each in enumerate(server.log) if each.headers["Range"] == "bytes=5-6")
    assert len(ports) > fork + 1
    assert not set(ports[:fork]) & set(ports[fork + 1 :])


def test_requests_that_cannot_be_met(serve, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = serve().url
    run("inspect", "gs://bucket/model").failed(2, "gs://bucket/model", "use s3://")
    run("inspect", url + "/absent/").failed(1, url + "/absent/", "HTTP 404")
    for arguments in [
        ["reshard", checkpoint, "s3://bucket/out"],
        ["load", checkpoint, "--save", "s3://bucket/out"],
        ["load", checkpoint, "--offload-dir", "s3://bucket/out"],
    ]:
        run(*arguments).failed(2, "s3://bucket/out", "only to local folders")
    assert not (tmp_path / "s3:").exists()
    paths = [checkpoint, url + "/checkpoint"]
    run("load", ranks=2, rank_arguments=lambda rank: [paths[rank]]).failed(2, "the same address")


def test_a_local_load_opens_no_libcurl(checkpoint):
    def opened(path):
        return run("inspect", path, rank_environment=lambda _: {"LD_DEBUG": "files"}).stderr

    assert "libcurl" not in opened(checkpoint) + output_of("ldd", BUILD / "libtpload_core.so")
    assert "libcurl" in opened("gs://bucket")
