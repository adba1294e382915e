"""Runs ranks as forks of a process that has done an engine's slow imports."""

import json
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from pathlib import Path

DEADLINE = 300


def run_one(work, rank, scratch):
    try:
        (scratch / f"{rank}.json").write_text(json.dumps(work(rank, scratch)))
    except BaseException:
        (scratch / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def on_forks(count, work, cache=None):
    """A list of what each `work(rank, scratch)` returned, or a text that says why they failed.

    tpload's cache is new and empty, unless a folder is given.
    """
    fork = multiprocessing.get_context("fork")

    def with_cache(rank, scratch):
        os.environ["XDG_CACHE_HOME"] = str(cache or scratch)
        return work(rank, scratch)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ranks = [fork.Process(target=run_one, args=(with_cache, r, scratch)) for r in range(count)]
        for rank in ranks:
            rank.start()
        multiprocessing.connection.wait([rank.sentinel for rank in ranks], DEADLINE)
        for rank in ranks:
            rank.join(10)
            rank.kill()
        if any(rank.exitcode != 0 for rank in ranks):
            errors = [path.read_text() for path in sorted(scratch.glob("*.error"))]
            return "\n".join(errors) or "a rank crashed or hung"
        return [json.loads((scratch / f"{rank}.json").read_text()) for rank in range(count)]
