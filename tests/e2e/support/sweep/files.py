"""Faults in loads and saves of local files."""

import shutil
from dataclasses import replace

from safetensors.torch import load_file

from support.bits import assert_ranks_hold
from support.checkpoints import write_hf
from support.faults import temporary_files
from support.programs import ROOT
from support.sweep.calls import MODEL, RANKS, assert_result, expected_slices
from support.sweep.causes import PHASES, assert_cause_is_named

OPTIONS = {"staging": "1MiB", "io": "buffered", "exchange": "always"}
OLDER_SAVE = ROOT / "tests/verify/saved-v1"

AT_ANY_DOOR = [
    *((point, "error") for point in ["header", "read", "allocate", "exchange", "write", "sync"]),
    *((point, effect) for point in ["header", "read"] for effect in ["transient", "short"]),
    *((point, "truncate") for point in ["header", "plan", "allocate", "read"]),
]
KINDS = {
    "command": [
        *AT_ANY_DOOR,
        *((point, "error") for point in ["new", "send"]),
        *((point, "kill") for point in ["init", "send", "read", "write", "sync"]),
        *((point, "term") for point in ["init", "header", "read", "exchange", "write"]),
    ],
    "C++": [*AT_ANY_DOOR, ("progress", "error"), ("new", "error"), ("send", "once")],
    "Python": [*AT_ANY_DOOR, ("progress", "error"), ("send", "once"), ("header", "int")],
}
STALLS = {
    "command": [
        *((point, "stop") for point in [*PHASES, "send", "allocate"]),
        *((point, "hang") for point in ["header", "plan", "read", "write", "sync"]),
    ],
    "C++": [(point, "stop") for point in ["header", "read", "exchange", "write"]],
    "Python": [("connect", "stop"), ("write", "stop"), ("header", "kill"), ("exchange", "kill")],
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def assert_draft_is_whole(out):
    """With the files that have been moved out of it."""
    new = {path.name: path for folder in (out, out / "tpload.draft") for path in folder.glob("*")}
    files = [new.get(f"model-rank-{rank}-part-0.safetensors") for rank in range(RANKS)]
    assert all(files), f"the new save is not whole: {sorted(new)}"
    assert_ranks_hold([load_file(file) for file in files], expected_slices())


def assert_no_save_is_lost(call, place):
    """After a failure, the folder has the older save or the new one; if in between, it says so."""
    older = contents(OLDER_SAVE) if call.variant == "over an older save" else {}
    held = contents(place / "out")
    if "tpload.unfinished" not in held and held != older:
        assert_result(call, place)
    elif "tpload.unfinished" in held and not older.items() <= held.items():
        assert_draft_is_whole(place / "out")


class Files:
    def __init__(self, door, folder):
        self.door, self.kinds, self.stalls = door, KINDS[door.name], STALLS[door.name]
        self._pristine = write_hf(folder / "pristine", MODEL, files=RANKS)
        self.calls = [replace(call, options=OPTIONS) for call in door.loads()]
        saves = [call for call in self.calls if call.verb in ("save", "reshard")]
        self.calls += [replace(call, variant="over an older save") for call in saves[:2]]

    def attempt(self, call, fault, place):
        source = shutil.copytree(self._pristine, place / "source")
        if call.variant:
            shutil.copytree(OLDER_SAVE, place / "out")
        trial = self.door.inject(call, source, fault, place)
        effect = fault.effect if trial.fired else None
        if trial.outcome.status == 0:
            assert_result(call, place)
        else:
            assert_no_save_is_lost(call, place)
        # A file may be cut after its last byte was read, and a signal may come too late to matter.
        if effect is None or (effect in ("truncate", "term") and trial.outcome.status == 0):
            trial.outcome.succeeded()
        else:
            assert_cause_is_named(self.door, fault, trial)
        if effect not in ("kill", "stop", "hang") and temporary_files(place / "out"):
            assert_draft_is_whole(place / "out")
        assert effect == "truncate" or contents(source) == contents(self._pristine)
        return trial

    def close(self):
        pass
