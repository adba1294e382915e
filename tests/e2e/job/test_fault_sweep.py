"""Seeded faults at every door: no hang, no wrong bits, nothing lost, and the cause named."""

import contextlib
import itertools
import random

import pytest

from support.sweep.command_door import CommandDoor
from support.sweep.drawing import sweep
from support.sweep.files import Files
from support.sweep.library_door import LibraryDoor
from support.sweep.stores import Stores
from support.sweep.transfers import Transfers
from support.web_server import forget_own_settings

FAULTS_IN_A_PIECE = 120
PIECES = {
    ("command", Files): 1,
    ("command", Stores): 1,
    ("C++", Files): 3,
    ("C++", Stores): 3,
    ("C++", Transfers): 2,
    ("Python", Files): 3,
    ("Python", Stores): 2,
    ("Python", Transfers): 2,
}


@pytest.fixture
def door(request, monkeypatch):
    forget_own_settings(monkeypatch)
    opened = CommandDoor() if request.param == "command" else LibraryDoor(request.param)
    with contextlib.closing(opened):
        yield opened


@pytest.fixture
def play(door, tmp_path):
    """play(scene_type, choose) fires the kinds that `choose` gives for the scene."""

    def run(scene_type, choose, first_seed=0):
        with contextlib.closing(scene_type(door, tmp_path)) as scene:
            kinds = choose(scene)
            fired = sweep(scene, kinds, tmp_path, first_seed)
        assert fired.total() == len(kinds)
        print(f"\n{door.name}, {scene_type.__name__}: {len(kinds)} faults: {dict(fired)}")

    return run


@pytest.mark.parametrize("door", ["command", "C++", "Python"], indirect=True)
def test_a_sample(door, play):
    scene_types = [scene_type for name, scene_type in PIECES if name == door.name]
    for scene_type in sorted(scene_types, key=lambda each: each is Stores):  # That one may skip.
        play(scene_type, lambda scene: random.Random(7).sample(scene.kinds, 4))


@pytest.mark.long
@pytest.mark.parametrize(
    ("door", "scene_type", "piece"),
    [(*key, piece) for key, count in PIECES.items() for piece in range(count)],
    indirect=["door"],
)
def test_many(play, scene_type, piece):
    first = piece * FAULTS_IN_A_PIECE

    def in_turn(scene):
        return list(
            itertools.islice(itertools.cycle(scene.kinds), first, first + FAULTS_IN_A_PIECE)
        )

    play(scene_type, in_turn, first)


@pytest.mark.long
@pytest.mark.parametrize(("door", "scene_type"), PIECES, indirect=["door"])
def test_those_that_wait_for_a_timeout(play, scene_type):
    play(scene_type, lambda scene: scene.stalls)
