"""Reads a saved folder with the safetensors library."""

import re

from safetensors.torch import load_file


def read_ranks(folder):
    """For each rank in order, its tensors by name."""
    ranks = {}
    for path in folder.glob("*.safetensors"):
        match = re.fullmatch(r"model-rank-(\d+)-part-\d+\.safetensors", path.name)
        assert match, f"unexpected file {path.name}"
        held, part = ranks.setdefault(int(match[1]), {}), load_file(path)
        assert not held.keys() & part.keys(), f"{path.name} repeats a tensor"
        held.update(part)
    assert sorted(ranks) == list(range(len(ranks)))
    return [ranks[rank] for rank in sorted(ranks)]
