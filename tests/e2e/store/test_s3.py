"""Against a real S3 server."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tpload
from support.bits import assert_ranks_hold
from support.checkpoints import write_hf, write_safetensors
from support.command import run
from support.every_format import FORMATS, MODEL, write_format
from support.inspection import facts_of
from support.loading import try_load
from support.reference import slices
from support.s3_server import KEY, SECRET, s3_server
from support.web_server import require_s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_s3_server()
    with s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.variables().items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(scope="module")
def address(server, tmp_path_factory):
    return server.upload(write_hf(tmp_path_factory.mktemp("llama"), MODEL, files=3), "llama")


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_on_three_ranks(form, s3, load, folder):
    options, tensors = write_format(form, folder)
    loaded = load(s3.upload(folder, form), *options, ranks=3)
    assert_ranks_hold(loaded.ranks, slices(tensors, MODEL, 3))


def test_onto_each_kind_of_device(s3, address, load, device):
    loaded = load(address + "/", "--dtype", "fp16", ranks=2, device=device)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 2, dtype=torch.float16))


def test_keys_that_are_hard_to_sign(s3, checkpoint):
    loaded = tpload.load(s3.upload(checkpoint, "a b+c/模型=é&%20@(1)~"), device="cpu")
    assert_ranks_hold([dict(loaded)], [MODEL.hf_tensors()])


def test_one_file_and_a_listing_of_several_pages(s3, folder):
    write_hf(folder, MODEL)
    for number in range(1001):
        (folder / f"a-note-{number}").touch()
    address = s3.upload(folder, "crowded")
    for each in [address, address + "/model.safetensors"]:
        facts = facts_of(each)
        assert (facts["path"], facts["architecture"]) == (address, "llama")


def test_a_saved_folder_with_its_digests(s3, checkpoint, load):
    address = s3.upload(load(checkpoint, ranks=2).folder, "saved")
    run("verify", address, checkpoint).succeeded()
    run("verify", address, ranks=2).succeeded()
    loaded = load(address, "--verify", ranks=3)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors(), MODEL, 3))


def test_reshard_brings_the_side_files(s3, checkpoint, tmp_path):
    (checkpoint / "tokenizer.json").write_text("{}")
    run("reshard", s3.upload(checkpoint, "whole"), tmp_path / "out", "--to", "hf").succeeded()
    assert_ranks_hold([load_file(tmp_path / "out" / "model.safetensors")], [MODEL.hf_tensors()])
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_an_overlay_from_the_bucket_on_local_files(s3, checkpoint, load, tmp_path):
    newer = {"model.norm.weight": torch.ones(MODEL.hidden, dtype=MODEL.dtype)}
    overlay = s3.upload(write_safetensors(tmp_path / "newer", newer), "newer")
    loaded = load(checkpoint, "--overlay", overlay, ranks=2)
    assert_ranks_hold(loaded.ranks, slices(MODEL.hf_tensors() | newer, MODEL, 2))


def test_the_library_saves_what_it_fetched(s3, address, tmp_path):
    tpload.save(tpload.load(address, device="cpu"), tmp_path / "saved")
    assert_ranks_hold([dict(tpload.load(tmp_path / "saved", device="cpu"))], [MODEL.hf_tensors()])


def test_plan_takes_the_rates_that_doctor_measures(s3, address):
    found = json.loads(run("doctor", address, "--json", ranks=2).succeeded().stdout)
    rates = [rank["read_rate"] for rank in found["ranks"]]
    assert min(rates) > 0
    assert found["node_read_rate"] == found["total_read_rate"] == pytest.approx(sum(rates), abs=2)
    advice = run("doctor", address).succeeded().stdout.partition("For plan: ")[2].splitlines()[0]
    planned = run("plan", address, "--tp", 2, *advice.split()).succeeded().stdout
    assert "Estimate for 1 node" in planned


@pytest.mark.parametrize(
    ("variable", "code"),
    [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ACCESS_KEY_ID", "InvalidAccessKey")],
)
def test_a_wrong_key(variable, code, s3, address, monkeypatch):
    monkeypatch.setenv(variable, "mistaken")
    outcome = try_load(address, ranks=3)
    outcome.failed(1, address, code, "check the credentials from the environment")
    assert not any(secret in outcome.stderr for secret in [KEY, SECRET, "mistaken"])


def test_a_wrong_key_on_one_rank(s3, address):
    def environment(rank):
        return {"AWS_SECRET_ACCESS_KEY": "mistaken"} if rank == 2 else {}

    outcome = run("load", address, "--device", "cpu", ranks=3, rank_environment=environment)
    outcome.failed(1, address + "/model-", "check the credentials")


def test_no_key(s3, address, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    try_load(address).failed(1, address, "no credentials found", "AWS_PROFILE")


def test_what_is_missing(s3, checkpoint):
    (checkpoint / "model-00002-of-00003.safetensors").unlink()
    address = s3.upload(checkpoint, "short")
    try_load(address, ranks=3).failed(1, address + "/model-00002", "NoSuchKey", "upload")
    try_load("s3://models/absent").failed(1, "s3://models/absent", "no such object")
    try_load("s3://absent/llama").failed(1, "s3://absent/llama", "NoSuchBucket")
