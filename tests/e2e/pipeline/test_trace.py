"""Where the time went: the report's slowest rank, and --trace."""

import itertools
import json
import os
import subprocess
from collections import defaultdict

import pytest

from support.checkpoints import write_hf
from support.command import BUILD, execute, run
from support.faults import HOST, Fault, inject
from support.loading import try_load
from support.models import Llama
from support.programs import mpirun


@pytest.fixture
def source(folder):
    return write_hf(folder, Llama(head_dim=8))


def read_trace(path):
    """{process name: {thread name: [(begin, end, name)]}}, checked against the format's rules."""
    events = json.loads(path.read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X"}

    def names(kind, key):
        pairs = [(e[key], e["args"]["name"]) for e in events if e["name"] == kind]
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    processes, threads = names("process_name", "pid"), names("thread_name", "tid")
    ranks = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event["ph"] == "X":
            assert min(event["ts"], event["dur"]) >= 0
            span = (event["ts"], event["ts"] + event["dur"], event["name"])
            ranks[processes[event["pid"]]][threads[event["tid"]]].append(span)
    for spans in (spans for rows in ranks.values() for spans in rows.values()):
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(spans))), "they overlap"
    return ranks


def names_in(rows):
    return {name for spans in rows.values() for _, _, name in spans}


def test_a_trace_shows_every_ranks_phases_and_lanes(load, source, tmp_path, device):
    path = tmp_path / "trace.json"
    options = ("--trace", path, "--exchange", "always", "--staging", "1MiB")
    report = load(source, *options, ranks=3, device=device).report
    ranks = read_trace(path)
    assert list(ranks) == [f"rank {rank} on {HOST}" for rank in range(3)]
    for rows, rank in zip(ranks.values(), report["ranks"], strict=True):
        assert [name for _, _, name in rows["phase"]] == ["start", "open", "plan", "load", "save"]
        assert names_in(rows) >= {"allocate", "read", "exchange", "wait"}
        opening = sum(end - begin for begin, end, name in rows["calling thread"] if name == "open")
        assert opening == pytest.approx(rank["phases"]["open"] * 1e6, abs=2)


def test_reshard_writes_a_trace(source, tmp_path):
    path = tmp_path / "out" / "trace.json"
    run("reshard", source, f"{tmp_path}/out/", "--tp", 2, "--trace", path).succeeded()
    (rows,) = read_trace(path).values()
    assert names_in(rows) >= {"reshard", "read", "write"}


def test_clocks_are_aligned(source, tmp_path):
    a_day_ahead = ["unshare", "--time", "--monotonic", "86400"]
    if subprocess.run([*a_day_ahead, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a time namespace: it needs root and Linux 5.6")
    command = [BUILD / "tpload", "load", source, "--device", "cpu", "--trace", tmp_path / "trace"]
    both = [*mpirun(1), *command, ":", "-np", 1, *a_day_ahead, "--fork", *command]
    # One process cannot read another's memory across namespaces.
    environment = os.environ | {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    execute(both, environment, 120).succeeded()
    first, second = (rows["phase"] for rows in read_trace(tmp_path / "trace").values())
    # Each rank is in the job at the same time as the other.
    assert max(first[0][0], second[0][0]) < min(first[-1][1], second[-1][1])


@pytest.mark.parametrize("path", ["absent/trace.json", ""], ids=["no folder", "a folder"])
@pytest.mark.parametrize("option", ["--trace", "--report"])
def test_a_bad_path_is_refused_before_the_load(tmp_path, option, path):
    try_load(tmp_path / "no checkpoint", option, tmp_path / path).failed(2, option, "cannot write")


@pytest.mark.parametrize("option", ["--trace", "--report"])
def test_no_file_of_a_checkpoint_is_overwritten(source, tmp_path, option):
    weights, out = next(source.glob("*.safetensors")), tmp_path / "out"
    before = weights.read_bytes()
    (link := tmp_path / "link.json").symlink_to(weights)
    for path in [weights, link, source / "config.json", out / "config.json", out / "tpload.json"]:
        try_load(source, "--save", out, option, path).failed(2, option, "checkpoint's own file")
    assert weights.read_bytes() == before
    try_load(source, option, source / "run.json").succeeded()


def test_the_rank_that_holds_up_the_others_is_named(source, tmp_path):
    # The others wait for it in the exchange, so all three end at the same time.
    path = tmp_path / "report.json"
    options = ("--exchange", "always", "--io", "buffered", "--staging", "1MiB", "--report", path)
    trial = inject([Fault("read", "pause", 1, 1)], "load", source, *options)
    assert f"slowest: rank 1 on {HOST}, in phase 'read'" in trial.outcome.succeeded().stdout
    report = json.loads(path.read_text())
    assert (report["slowest_rank"], report["slowest_phase"]) == (1, "read")
