"""The whole architecture file for a model, before anything is inherited."""

from __future__ import annotations

import re
from typing import Any

from tpload.describe._document import Document
from tpload.describe._observation import Observation
from tpload.describe._rules import Rules


def whole_document(rules: Rules, first: Observation, defaults: dict[str, Any]) -> Document:
    document: Document = {("base_prefix",): first.base_prefix}
    read = rules.sizes.keys_read
    document |= {("defaults", n): v for n, v in defaults.items() if n in read and v is not None}
    document |= {("sizes", name): text for name, text in rules.sizes.definitions.items()}
    document |= {("splits", name): spec for name, spec in rules.splits.items()}
    for path, node in rules.nodes.items():
        document |= {("modules", *path.split("."), name): value for name, value in node.items()}
    classes = {node["@class"] for node in rules.nodes.values() if "@class" in node}
    document["no_split",] = sorted(classes)
    for name, patterns in first.lists.items():
        if modules := _protected(patterns, first):
            document[name,] = modules
    return document


def _protected(patterns: list[str], model: Observation) -> list[str]:
    """transformers looks for a pattern anywhere in a name, and tpload for whole components."""

    def named_by(part: str) -> set[str]:
        return {name for name in model.tensors if f".{part}." in f".{name}."}

    wanted = {
        name
        for name, seen in model.tensors.items()
        if any(re.search(p.replace("*", ".*"), held) for p in patterns for held in seen.held_as)
    }
    parts = [each for each in patterns if named_by(each) and named_by(each) <= wanted]
    for name in sorted(wanted):
        if not any(name in named_by(each) for each in parts):
            components = name.split(".")
            endings = (".".join(components[at:]) for at in reversed(range(len(components))))
            parts.append(next(each for each in endings if named_by(each) <= wanted))
    return parts


def layouts_in_memory(rules: Rules) -> list[dict[str, Any]]:
    """Ways to write the names of `state_dict()` as a layout, the shortest first."""
    sources: dict[str, list[str]] = {}
    for path, seen in rules.examples.items():
        if not seen.is_box:
            return []
        numbers = iter(re.findall(r"(?<![^.])(?:\d+|\{\w+\})(?![^.])", path))
        held = ".".join(next(numbers, c) if c.isdigit() else c for c in seen.held_as[0].split("."))
        sources.setdefault(held, []).append(path)
    exact = {
        name: {"fuse": paths} if len(paths) > 1 else paths[0]
        for name, paths in sources.items()
        if paths != [name]
    }
    by_module = dict(_without_common_ending(*each) for each in exact.items())
    return [by_module, exact] if exact else []


def _without_common_ending(name: str, source: Any) -> tuple[str, Any]:
    while isinstance(source, str) and "." in name and "." in source:
        (outer, leaf), (source_outer, source_leaf) = name.rsplit(".", 1), source.rsplit(".", 1)
        if leaf != source_leaf or outer == source_outer:
            break
        name, source = outer, source_outer
    return name, source
