"""Draws where each fault strikes, and goes on until it really has."""

import functools
import random
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import devices
from support.faults import Fault

MOST_DRAWS = 8
MOST_PROBLEMS = 10


def draw(chance, kind, calls, census_of):
    point, effect = kind
    for index in chance.sample(range(len(calls)), len(calls)):
        counts = [counted[point] for counted in census_of(index)]
        # The stand-in's own allocations are not the product's.
        if any(counts) and (point != "new" or calls[index].device is devices.CPU):
            rank = chance.choice([rank for rank, count in enumerate(counts) if count])
            # The number of these calls depends on timing, so the last ones may not come again.
            reach = -(-counts[rank] // 2) if point in ("send", "new") else counts[rank]
            return calls[index], Fault(point, effect, rank, chance.randrange(reach))
    pytest.fail(f"no call passes the point {point}")


def sweep(scene, kinds, folder, first_seed=0):
    """Fires one fault of each of `kinds`, and counts them by the calls that they struck."""
    problems, fired = [], []

    def attempt(call, fault):
        place = Path(tempfile.mkdtemp(dir=folder))
        trial = scene.attempt(call, fault, place)
        shutil.rmtree(place)
        return trial

    @functools.cache
    def census_of(index):
        """How often each rank passes each point in a run without faults."""
        return [log.calls for log in attempt(scene.calls[index], None).logs]

    def fire(seed, kind):
        chance = random.Random(seed)
        for _ in range(MOST_DRAWS if len(problems) < MOST_PROBLEMS else 0):
            call, fault = draw(chance, kind, scene.calls, census_of)
            try:
                if attempt(call, fault).fired:
                    return fired.append(call.variant or call.verb)
            except (AssertionError, pytest.fail.Exception) as error:
                scene.door.reset()
                on = f"{call.verb} {call.variant} on {call.device.option}"
                return problems.append(f"seed {seed}: {on}, {fault}: {error}")
        return problems.append(f"{kind} never fired")

    with ThreadPoolExecutor(scene.door.calls_at_once) as pool:
        list(pool.map(fire, range(first_seed, first_seed + len(kinds)), kinds))
    if problems:
        pytest.fail("\n".join(problems[:MOST_PROBLEMS]), pytrace=False)
    return Counter(fired)
