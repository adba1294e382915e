"""The estimate of `tpload plan`. bench/estimate.py checks its times against a real link."""

import json

import pytest

from support.bits import byte_count
from support.checkpoints import write_hf
from support.command import run
from support.models import Llama
from support.planning import counts, max_memory, plan
from support.reference import slices

MODEL = Llama(vocabulary=48)
TOTAL = byte_count(MODEL.hf_tensors())


def estimate(checkpoint, *options):
    return plan(checkpoint, *options)["estimate"]


def bytes_of(found):
    return {name: limit["bytes"] for name, limit in found["limits"].items()}


@pytest.mark.parametrize(
    ("mesh", "nodes_with_files"),
    [
        (["--tp", 2, "--dp", 2, "--io", "buffered", "--staging", "1MiB"], 4),
        (["--tp", 2, "--pp", 2, "--io", "cached", "--dtype", "fp32"], 4),
        (["--tp", 4, "--io", "direct"], 1),
    ],
)
def test_a_load_reads_and_sends_what_was_planned(tmp_path, folder, mesh, nodes_with_files):
    write_hf(folder, Llama(head_dim=16, tied=True))
    report = tmp_path / "report.json"
    run(
        *("load", "--device", "cpu", "--report", report, *mesh),
        ranks=4,
        rank_arguments=lambda rank: [folder if rank < nodes_with_files else tmp_path / "nothing"],
    ).succeeded()
    loaded = json.loads(report.read_text())["ranks"]
    found = estimate(folder, *mesh, "--ranks-per-node", 1, "--nodes-with-files", nodes_with_files)
    keys = "bytes_read", "bytes_sent"
    assert counts(found["nodes"], *keys) == counts(loaded, *keys)
    assert any(rank["bytes_sent"] for rank in loaded)


def test_many_replicas_relay_what_was_planned(tmp_path, folder):
    write_hf(folder, Llama(head_dim=16, tied=True))
    options = ["--tp", 2, "--dp", 5, "--io", "buffered", "--staging", "1MiB", "--dtype", "fp32"]
    report = tmp_path / "report.json"
    run("load", folder, "--device", "cpu", "--report", report, *options, ranks=10).succeeded()
    found = estimate(folder, *options, "--ranks-per-node", 1)
    keys = "bytes_read", "bytes_sent"
    assert counts(found["nodes"], *keys) == counts(json.loads(report.read_text())["ranks"], *keys)


def test_a_relay_crosses_each_link_once_for_all_of_a_nodes_replicas(folder):
    options = ["--dp", 16, "--ranks-per-node", 8, "--link-rate", "1KB/s"]
    found = estimate(write_hf(folder, MODEL), *options)
    assert bytes_of(found)["link"] == TOTAL
    assert (found["exchange_seconds"], found["relay_seconds"]) == (None, TOTAL / 1000)


def test_io_cached_plans_the_shorter_runs_of_a_warm_load(tmp_path, folder):
    """The columns of down_proj lie in runs of 64 KiB."""
    write_hf(folder, Llama(heads=2, kv_heads=2, ffn_multiple=65536, layers=1))
    sent = {}
    for io in ["cached", "buffered"]:
        options = ["--tp", 2, "--io", io]
        report = tmp_path / "report.json"
        run("load", folder, "--device", "cpu", "--report", report, *options, ranks=2).succeeded()
        sent[io] = counts(json.loads(report.read_text())["ranks"], "bytes_sent")
        planned = estimate(folder, *options, "--ranks-per-node", 1)["nodes"]
        assert counts(planned, "bytes_sent") == sent[io]
    assert sent["cached"] != sent["buffered"]


@pytest.mark.parametrize("per_node", [1, 2, 3, 5, 8])
def test_a_node_without_files_receives_all_that_its_ranks_hold(folder, per_node):
    held = [byte_count(tensors) for tensors in slices(MODEL.hf_tensors(), MODEL, 4)] * 2
    options = ["--tp", 4, "--dp", 2, "--ranks-per-node", per_node, "--nodes-with-files", 1]
    nodes = estimate(write_hf(folder, MODEL), *options)["nodes"]
    others = [sum(held[first : first + per_node]) for first in range(per_node, 8, per_node)]
    assert counts(nodes, "bytes_read", "bytes_sent", "bytes_received") == [
        [TOTAL, sum(others), 0],
        *([0, 0, received] for received in others),
    ]


def test_stages_on_their_own_nodes_need_no_link(folder):
    options = ["--tp", 2, "--pp", 2, "--ranks-per-node", 2, "--link-rate", "1GB/s"]
    found = estimate(write_hf(folder, MODEL), *options)
    assert found["limits"]["link"] == {"bytes": 0, "bytes_per_second": 1e9, "seconds": 0}
    assert (found["seconds"], found["bottleneck"]) == (None, None)


@pytest.mark.parametrize("slowest", ["node_read", "total_read", "link", "upload"])
def test_the_slowest_limit_gives_the_time(folder, slowest):
    rates = dict.fromkeys(["node_read", "total_read", "link", "upload"], "1GB/s")
    rates[slowest] = "8kbit/s"
    options = [f"--{name.replace('_', '-')}-rate={rate}" for name, rate in rates.items()]
    options += ["--dp", 3, "--ranks-per-node", 1, "--nodes-with-files", 1]
    found = estimate(write_hf(folder, MODEL) / "config.json", *options)
    expected = {"node_read": TOTAL, "total_read": TOTAL, "link": 2 * TOTAL, "upload": TOTAL}
    assert bytes_of(found) == expected
    assert found["bottleneck"] == slowest
    assert found["seconds"] == pytest.approx(expected[slowest] / 1000)


def test_offloaded_modules_are_read_afterwards_and_never_uploaded(folder):
    on_host = MODEL.hf_tensors()["lm_head.weight"].nbytes
    options = ["--device-map", '{"": 0, "lm_head": "cpu"}', *max_memory({0: "1GB", "cpu": "1GB"})]
    rates = ["--node-read-rate", "2KB/s", "--upload-rate", "1KB/s"]
    found = estimate(write_hf(folder, MODEL), *options, *rates)
    assert bytes_of(found)["upload"] == TOTAL - on_host
    assert found["seconds"] == pytest.approx((TOTAL - on_host) / 1000 + on_host / 2000)


@pytest.mark.parametrize(("io", "fetches"), [("auto", 1), ("direct", 4)])
def test_without_the_exchange_a_node_fetches_whole_rows(folder, io, fetches):
    tensors = MODEL.hf_tensors()
    by_columns = sum(t.nbytes for n, t in tensors.items() if "o_proj" in n or "down_proj" in n)
    norms = sum(t.nbytes for t in tensors.values() if t.ndim == 1)
    options = ["--tp", 4, "--dp", 2, "--exchange", "never", "--io", io, "--ranks-per-node", 4]
    found = bytes_of(estimate(write_hf(folder, MODEL), *options))
    expected = TOTAL + (fetches - 1) * (by_columns + norms)
    assert found["node_read"] == pytest.approx(expected, rel=0.01)
    assert (found["total_read"], found["link"]) == (2 * found["node_read"], 0)


def test_no_rate_is_invented(folder):
    assert "estimate" not in plan(write_hf(folder, MODEL), "--dp", 2)
    found = estimate(folder, "--dp", 2, "--ranks-per-node", 1)
    assert [found["seconds"], *(limit["seconds"] for limit in found["limits"].values())] == [
        None
    ] * 5
    assert "No estimate" in run("plan", folder, "--ranks-per-node", 1).succeeded().stdout


def test_the_text_names_the_time_and_the_bottleneck(tmp_path, folder):
    job = {"dp": 2, "ranks_per_node": 1, "nodes_with_files": 1, "link_rate": f"{TOTAL * 4}bit/s"}
    (tmp_path / "job.json").write_text(json.dumps(job))
    text = (
        run("plan", write_hf(folder, MODEL), "--config", tmp_path / "job.json").succeeded().stdout
    )
    assert "2 nodes: 2.00 s plus set-up. The bottleneck is one node's link." in text


def test_a_rate_in_bits_is_reported_in_bytes(folder):
    limits = estimate(write_hf(folder, MODEL), "--upload-rate", "400Gbit/s")["limits"]
    assert limits["upload"]["bytes_per_second"] == 50e9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            (["--upload-rate", rate], ["--upload-rate", f"'{rate}'", "400Gbit/s"])
            for rate in ["400", "25GB", "25gb/s", "0GB/s", "-1GB/s", "GB/s", "infGB/s", "1e99B/s"]
        ),
        (["--link-rate", "1GB/s"], ["--ranks-per-node"]),
        (["--ranks-per-node", 0], ["--ranks-per-node", "'0'"]),
    ],
)
def test_a_bad_cluster_is_refused(folder, options, words):
    run("plan", write_hf(folder, MODEL), "--tp", 2, *options).failed(2, *words)
