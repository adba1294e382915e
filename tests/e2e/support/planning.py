"""Runs `tpload plan`, and reads device maps and offload folders as accelerate does."""

import json

from support.command import run


def plan(checkpoint, *options):
    return json.loads(run("plan", checkpoint, "--json", *options).succeeded().stdout)


def max_memory(budgets):
    return "--max-memory", ",".join(f"{device}={size}" for device, size in budgets.items())


def device_of(name, device_map):
    """That of the longest dotted prefix in the map."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map[name]


def read_offloaded(folder):
    from accelerate.utils import OffloadedWeightsLoader

    return dict(OffloadedWeightsLoader(save_folder=folder))


def counts(ranks, *keys):
    """The named counts of each rank in a plan or a report."""
    return [[rank[key] for key in keys] for rank in ranks]
