"""Faults that pass are retried. The others end the job on all ranks, with one message."""

import collections
import os
import random
import shutil
import threading
import time

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.command import run
from support.every_format import FORMATS, MODEL, write_format
from support.loading import try_load
from support.network_faults import FINAL, PASSING
from support.reference import slices
from support.saved import read_ranks


@pytest.fixture(autouse=True)
def _impatient(monkeypatch, _isolated):
    monkeypatch.setenv("TPLOAD_HTTP_STALL_SECONDS", "0.9")


def on_weights(fault, name="model-00002"):
    return lambda it: fault(it) if it.is_for_weights and name in it.path else it.send_file()


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_on_every_first_attempt(fault, serve, checkpoint, load):
    # A resumed request has the end of the one that failed. Stalls are slow, so they are fewer.
    seen, lock = set(), threading.Lock()

    def respond(exchange):
        with lock:
            is_first = (key := (exchange.path, exchange.wanted.stop)) not in seen
            seen.add(key)
        is_spared = "stall" in fault and "model-00002" not in exchange.path
        (PASSING[fault] if is_first and not is_spared else type(exchange).send_file)(exchange)

    server = serve(respond)
    assert_ranks_hold(load(server.url + "/checkpoint/").ranks, [MODEL.hf_tensors()])
    assert len(server.log) > len(seen)


def test_a_short_body_goes_on_where_it_ended(serve, checkpoint, load):
    server = serve(on_weights(lambda it: it.send_file(cut=0.8 if len(it.wanted) > 9 else None), ""))
    assert_ranks_hold(load(server.url + "/checkpoint/").ranks, [MODEL.hf_tensors()])
    assert server.bytes_sent < 1.05 * sum(path.stat().st_size for path in checkpoint.iterdir())


def test_retry_after_is_heeded(serve, checkpoint):
    times = []

    def respond(exchange):
        if "model-00002" in exchange.path:
            times.append(time.monotonic())
            if len(times) == 1:
                return exchange.answer(429, headers={"Retry-After": 1})
        return exchange.send_file()

    run("inspect", serve(respond).url + "/checkpoint/").succeeded()
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("fault", FINAL)
def test_a_final_fault(fault, serve, checkpoint):
    respond, words = FINAL[fault]
    address = serve(on_weights(respond)).url + "/checkpoint/"
    try_load(address, ranks=3).failed(1, address + "model-00002-of-00003.safetensors", words)


@pytest.mark.parametrize(
    "server_habit",
    [{}, {"if_match": False}, {"headers": {"ETag": None}}],
    ids=["If-Match", "only an ETag", "only a date"],
)
def test_a_file_that_is_replaced_by_one_of_its_size(server_habit, serve, checkpoint, tmp_path):
    path = checkpoint / "model-00002-of-00003.safetensors"
    newer = tmp_path / "newer"
    newer.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    os.utime(newer, (time.time() + 5,) * 2)
    once = threading.Lock()

    def respond(exchange):
        with once:
            if exchange.is_for_weights and newer.exists():
                newer.replace(path)
        exchange.send_file(**server_habit)

    try_load(serve(respond).url + "/checkpoint/", ranks=3).failed(1, path.name, "was replaced")


def test_a_server_that_knows_no_ranges_at_all(serve, folder):
    write_hf(folder, MODEL)
    address = serve(lambda it: it.send_file(ranges=False)).url + "/checkpoint/"
    try_load(address, ranks=2).failed(1, address + "model.safetensors", "ignores Range requests")


def test_a_fault_that_never_passes(serve, checkpoint, monkeypatch):
    monkeypatch.setenv("TPLOAD_HTTP_ATTEMPTS", "3")
    address = serve(on_weights(PASSING["503"])).url + "/checkpoint/"
    try_load(address, ranks=2).failed(1, "model-00002", "HTTP 503, after 3 attempts")


def test_a_file_that_cannot_be_asked_for_is_not_taken_as_absent(serve, checkpoint, monkeypatch):
    monkeypatch.setenv("TPLOAD_HTTP_ATTEMPTS", "2")
    server = serve(lambda it: it.answer(500) if "quantize_config" in it.path else it.send_file())
    try_load(server.url + "/checkpoint/", ranks=2).failed(1, "quantize_config.json", "HTTP 500")


@pytest.mark.parametrize("stage", ["fetching", "reading"])
def test_the_timeout_ends_a_stall(stage, serve, checkpoint, monkeypatch):
    monkeypatch.setenv("TPLOAD_HTTP_STALL_SECONDS", "1000")
    stall = PASSING["stall"]
    address = serve(stall if stage == "fetching" else on_weights(stall)).url + "/checkpoint/"
    try_load(address, "--timeout", 3, ranks=2).failed(1, "no progress", "is still " + stage)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 40))]
)
def test_sweep(seed, serve, folder, tmp_path):
    """Each job meets 8 faults that pass, and every fourth job then one that does not."""
    chance = random.Random(seed)
    options, tensors = write_format(chance.choice(FORMATS), folder)
    ranks, final = chance.choice([1, 2, 3]), chance.choice([*FINAL]) if seed % 4 == 3 else None
    options += ["--staging", chance.choice(["1MiB", "2MiB", "4MiB"])]
    # Most other requests are for names that are not there.
    due = dict(zip(chance.sample(range(24), 8), chance.choices([*PASSING], k=8), strict=True))
    counts, lock = collections.Counter(), threading.Lock()

    def respond(exchange):
        with lock:
            counts["all"] += (is_there := (tmp_path / exchange.asked.path[1:]).is_file())
            fault = due.pop(counts["all"] - 1, None) if is_there else None
        if fault:
            return PASSING[fault](exchange)
        if final and not due and exchange.is_for_weights:
            return FINAL[final][0](exchange)
        return exchange.send_file()

    address = serve(respond).url + "/checkpoint/"
    outcome = try_load(address, *options, "--save", tmp_path / "saved", ranks=ranks)
    assert not due
    if final:
        outcome.failed(1, address, FINAL[final][1])
        assert not (tmp_path / "saved" / "tpload.json").exists()
    else:
        outcome.succeeded()
        assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(tensors, MODEL, ranks))
    shutil.rmtree(folder)
