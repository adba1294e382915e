"""Opens the same files as an engine's default loader would, wherever it could read them."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tpload._addresses import inside, is_address
from tpload._errors import RequestError

# What an engine would take for a model's files, though each holds one rank's slices.
RANK_FILE = re.compile(r".*rank[-_]?\d+.*|shard-\d+.*|consolidated\.\d+\..*")
TORCH_SET = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
OTHER_FORMATS = ("tpload.json", ".metadata", "latest_checkpointed_iteration.txt")


class Part(NamedTuple):
    """What tpload opens as one checkpoint."""

    path: str
    label: str = ""
    """Its name in the model's folder, which each node may have in another place."""
    homes: Mapping[str, str] = {}
    """An index's: the file of each tensor, in the index's folder."""

    @property
    def series(self) -> tuple[str, ...] | None:
        """What a numbered file shares with the rest of its set, which tpload may open with it."""
        numbered = NUMBERED.fullmatch(self.label)
        return numbered.groups() if numbered else None

    def in_order(self, names: Sequence[str]) -> list[str]:
        """As the engines read them. It decides between two that go to the same place."""
        files = sorted(set(self.homes.values()), key=_naturally)
        by_file: dict[str | None, list[str]] = {each: [] for each in (*files, None)}
        for name in sorted(names):
            by_file[self.homes.get(name)].append(name)
        return [name for each in by_file.values() for name in each]

    def file_of(self, name: str) -> Path:
        return Path(self.path).parent / self.homes[name] if name in self.homes else Path(self.path)


class Files(NamedTuple):
    parts: list[Part]
    suit_engine: bool = False
    """Whether the engine's own reader takes them too, so that they need no other layout."""
    are_sorted: bool = False
    """Whether that reader gives a file's tensors by name, and not as they are stored."""
    obstacle: str = ""
    """Why tpload cannot read just these files."""


def find_files(
    name: str,
    subfolder: str | None,
    patterns: Sequence[str] | None,
    ask_engine: Callable[[], tuple[str, list[str], str | None]],
) -> Files:
    """The engine gives a folder, its choice of files, and an index's name. It may download them."""
    if is_address(name):
        return _at_address(inside(name, f"{subfolder}/") if subfolder else name, patterns)
    local = Path(name, subfolder or "")
    if patterns is None and _is_in_other_format(local):
        return Files([Part(str(local))])
    try:
        folder, found, index_name = ask_engine()
    except RuntimeError:
        if patterns is not None or not local.is_dir():
            raise
        return Files([Part(str(local))])  # The engine sees no weights there, but we may.
    return _among(folder, found, index_name, by_pattern=patterns is not None)


def _at_address(address: str, patterns: Sequence[str] | None) -> Files:
    if not patterns:
        return Files([Part(address)], are_sorted=True)
    # As in a folder, the first pattern that matches wins, and a server need not list its files.
    file = patterns[0].rpartition("/")[2]
    if file != "*.safetensors" and set(patterns[0]) & set("*?["):
        raise RequestError(
            f"the model asks for the files {patterns[0]!r}, which cannot be matched at an "
            "address; download them, and load from the folder"
        )
    path = inside(address, patterns[0].removesuffix("*.safetensors"))
    return Files([Part(path, patterns[0])], are_sorted=True)


def _is_in_other_format(path: Path) -> bool:
    """Whether it is a local checkpoint that only tpload reads."""
    if not path.is_dir():
        return path.exists()
    return any((path / name).exists() for name in OTHER_FORMATS)


def _among(folder: str, found: list[str], index_name: str | None, *, by_pattern: bool) -> Files:
    """`by_pattern` says that the model has named the files."""
    parts = [Part(each, os.path.relpath(each, folder)) for each in sorted(found, key=_naturally)]
    if not by_pattern and all(RANK_FILE.fullmatch(Path(each).name) for each in found):
        return Files([Part(folder)])
    if not parts[0].label.endswith(".safetensors"):
        is_a_set = not by_pattern and all(TORCH_SET.fullmatch(each.label) for each in parts)
        return (
            Files([Part(folder)], suit_engine=True)
            if is_a_set
            else _one_by_one(parts, are_sorted=False)
        )
    if not by_pattern and index_name and (index := Path(folder, index_name)).exists():
        homes: dict[str, str] = json.loads(index.read_text())["weight_map"]
        listed = {Path(folder, each) for each in set(homes.values())}
        # An engine may add files to the index's, or give each rank its own.
        if listed <= set(map(Path, found)):
            others = [each for each in parts if Path(each.path) not in listed]
            parts = [Part(str(index), index_name, homes), *others]
    return _one_by_one(parts, are_sorted=True)


def _one_by_one(parts: list[Part], *, are_sorted: bool) -> Files:
    counts = Counter(each.series for each in parts)
    is_partial = any(series and count < int(series[1]) for series, count in counts.items())
    obstacle = "only some of the numbered files are to be read" if is_partial else ""
    return Files(parts, True, are_sorted, obstacle)


def _naturally(path: str) -> list[int | str]:
    return [int(each) if each.isdigit() else each for each in re.split(r"(\d+)", Path(path).name)]
