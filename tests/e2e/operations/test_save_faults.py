"""After a kill or a full disk, a folder is whole or is refused, and nothing was lost."""

import os
import random
import shutil
import signal
import subprocess

import pytest

from support.checkpoints import write_hf
from support.command import BUILD, run
from support.loading import try_load
from support.models import Llama
from support.resharding import contents, faulty, reshard

FORMATS = {
    "ranks": ("--tp", 3),
    "hf": ("--to", "hf", "--max-shard-size", "100KB"),
    "meta": ("--to", "meta", "--tp", 2),
}
LAST_FILE = {"ranks": "tpload.json", "hf": "config.json", "meta": "config.json"}


@pytest.fixture
def source(folder):
    return write_hf(folder, Llama(layers=1))


@pytest.fixture
def old(tmp_path):
    """Another checkpoint, in more files than any that replaces it, beside a file of the user's."""
    old = reshard(write_hf(tmp_path / "other", Llama()), tmp_path / "old", "--tp", 4)
    (old / "notes.txt").write_text("keep me")
    return old


def top_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def logged_calls(tmp_path, *arguments):
    reshard(*arguments, rank_environment=faulty("disk", log=tmp_path / "calls"))
    return [tuple(line.split(" ", 1)) for line in (tmp_path / "calls").read_text().splitlines()]


@pytest.mark.parametrize("force", [False, True], ids=["new", "forced"])
@pytest.mark.parametrize(
    ("to", "points"),
    [("ranks", 10), *(pytest.param(to, 50, marks=pytest.mark.long) for to in FORMATS)],
)
def test_killed_writer_leaves_a_whole_or_a_refused_folder(source, old, tmp_path, to, points, force):
    out, options = tmp_path / "out", (*FORMATS[to], *["--force"] * force)

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        if force:
            shutil.copytree(old, out)

    reset()
    calls = logged_calls(tmp_path, source, out, *options)
    whole, states = contents(out), set()
    between = random.Random(6).sample(range(1, len(calls) - 1), min(points, len(calls)) - 2)
    for point in [0, *between, len(calls) - 1]:
        reset()
        killed = run(
            "reshard", source, out, *options, rank_environment=faulty("disk", kill_at=point)
        )
        assert killed.status == -signal.SIGKILL
        if (out / "tpload.unfinished").exists():
            state = "unfinished"
            try_load(out).failed(1, "never finished")
        elif contents(out) == whole:
            state = "whole"
        else:
            state = "as before"
            assert top_files(out) == (top_files(old) if force else {})
        states.add(state)
        if state != "whole":
            reshard(source, out, *options)
        assert contents(out) == whole
    assert states == {"as before", "unfinished", "whole"}


@pytest.mark.parametrize("to", FORMATS)
def test_files_are_synced_before_they_appear(source, tmp_path, to):
    out = tmp_path / "out"
    calls = logged_calls(tmp_path, source, out, *FORMATS[to])
    renames = [i for i, (call, _) in enumerate(calls) if call == "rename"]
    for path in out.iterdir():
        draft = str(out / "tpload.draft" / path.name)
        last_write = max(i for i, call in enumerate(calls) if call == ("pwrite", draft))
        assert last_write < calls.index(("fsync", draft)) < renames[0]
    assert calls[renames[-1]] == ("rename", str(out / LAST_FILE[to]))
    ending = [("fsync", str(out)), ("remove", str(out / "tpload.unfinished")), ("fsync", str(out))]
    assert calls[-3:] == ending


@pytest.mark.parametrize("to", FORMATS)
def test_full_disk_is_named_and_loses_nothing(source, old, tmp_path, to):
    whole = contents(reshard(source, tmp_path / "whole", *FORMATS[to]))
    size, out, before = sum(map(len, whole.values())), tmp_path / "out", contents(old)
    fills = [
        {"disk_bytes": room} for room in (0, random.Random(to).randrange(size // 2), size - 1000)
    ]
    for fill in [*fills, {"sync_fails": 1}]:
        full = faulty("disk", **fill)
        run("reshard", source, out, *FORMATS[to], rank_environment=full).failed(1, out, "No space")
        assert contents(out) == {"tpload.unfinished": b""}
        forced = run("reshard", source, old, *FORMATS[to], "--force", rank_environment=full)
        forced.failed(1, old, "No space")
        assert contents(old) == before
    try_load(out).failed(1, "never finished")
    assert contents(reshard(source, out, *FORMATS[to])) == whole


def test_a_failure_just_before_the_swap_leaves_the_old_checkpoint_loadable(source, old, tmp_path):
    rehearsal, before = shutil.copytree(old, tmp_path / "rehearsal"), contents(old)
    calls = logged_calls(tmp_path, source, rehearsal, "--force")
    marking = faulty("disk", fail_at=calls.index(("fsync", str(rehearsal))))
    run("reshard", source, old, "--force", rank_environment=marking).failed(1, old, "No space")
    assert contents(old) == before


def test_one_ranks_full_disk_fails_the_job(source, tmp_path):
    full, out = faulty("disk", disk_bytes=10_000), tmp_path / "out"
    for command in [("reshard", source, out, "--tp", 2), ("load", source, "--save", out)]:
        outcome = run(*command, ranks=2, rank_environment=lambda r: full(r) if r == 1 else {})
        outcome.failed(1, "model-rank-1-part-0.safetensors", "No space")
        try_load(out).failed(1, "never finished")


def test_force_replaces_the_checkpoint_and_keeps_other_files(load, source, old):
    before = contents(old)
    run("reshard", source, old).failed(2, old, "--force")
    assert contents(old) == before
    try_load(source, "--save", old, "--force", ranks=2).succeeded()
    assert contents(old) == contents(load(source, ranks=2).folder) | {"notes.txt": b"keep me"}


def test_the_source_is_never_replaced(source, tmp_path):
    before, links = contents(source), tmp_path / "links"
    (tmp_path / "alias").symlink_to(source)
    links.mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    for checkpoint, out in [(source, source), (source, tmp_path / "alias"), (links, source)]:
        run("reshard", checkpoint, out, "--force").failed(2, "holds the source")
        try_load(checkpoint, "--save", out, "--force").failed(2, "holds the source")
    assert contents(source) == before


def test_a_second_writer_is_refused(source, tmp_path):
    out = tmp_path / "out"
    stopping = {name: str(value) for name, value in faulty("disk", stop_at=8)(0).items()}
    command = [BUILD / "tpload", "reshard", source, out]
    with subprocess.Popen(command, env=os.environ | stopping, stdout=subprocess.DEVNULL) as first:
        os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            run("reshard", source, out, "--tp", 2).failed(2, "another tpload")
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0
    run("verify", source, out).succeeded()


@pytest.mark.parametrize("occupied", [False, True], ids=["new", "occupied"])
@pytest.mark.parametrize("moment", ["pwrite", "rename", "last step"])
def test_a_second_writer_on_another_nfs_client_is_refused(source, old, tmp_path, occupied, moment):
    out, rehearsal = tmp_path / "out", tmp_path / "rehearsal"
    for each in [out, rehearsal] if occupied else []:
        shutil.copytree(old, each)
    calls = [call for call, _ in logged_calls(tmp_path, source, rehearsal, "--force")]
    point = len(calls) - 2 if moment == "last step" else calls.index(moment)
    stopping = faulty("disk", stop_at=point, nfs_locks=1)(0)
    environment = os.environ | {name: str(value) for name, value in stopping.items()}
    command = [BUILD / "tpload", "reshard", source, out, "--force"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as first:
        os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            before, on_nfs = contents(out), faulty("disk", nfs_locks=1)
            second = run("reshard", source, out, "--tp", 2, "--force", rank_environment=on_nfs)
            second.failed(2, "another tpload")
            assert contents(out) == before
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0
    assert contents(out) == contents(rehearsal)
