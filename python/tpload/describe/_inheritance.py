"""Shortens an architecture file to its differences from the nearest built-in one."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from tpload import _native
from tpload._errors import Error
from tpload.describe._document import Document, Path, as_json, as_text

BASES_TRIED = 2
FIRST_TRIALS = 5
IN_MEMORY = "hf5_module"
_LISTS = ("keep_fp32", "keep_fp32_strict")
_ORDER = ("extends", "model_types", "base_prefix", "defaults", "sizes", "splits", "modules")


def unrolled(document: Document, config: str) -> str:
    return _native.unroll(json.dumps(as_json(document)), config)


def shortest(whole: Document, configs: list[str], computed: set[str]) -> Document:
    """It gives the same as `whole` for each config. `computed` are the model's unsaved buffers."""
    expected = {config: unrolled(whole, config) for config in configs}
    telling = configs[:1]

    def first_difference(document: Document, among: list[str]) -> str | None:
        text = json.dumps(as_json(document))
        for config in among:
            with contextlib.suppress(Error):
                if _native.unroll(text, config) == expected[config]:
                    continue
            return config
        return None

    def shortened(document: Document) -> Document:
        """Most configs tell the same, so one joins the trials only after the others missed it."""
        while True:
            short = _without_needless(document, lambda each: not first_difference(each, telling))
            if (config := first_difference(short, configs)) is None:
                return short
            telling.insert(0, config)

    telling += sorted(configs, key=len)[-FIRST_TRIALS:]
    nodes = _nodes_of(whole)
    # Only these are sure to stay as they are.
    outlines = {
        name: outline
        for name, outline in json.loads(_native.outlines()).items()
        if outline["is_complete"] and not outline["has_parts"]
    }
    found: list[Document] = []
    for name in sorted(outlines, key=lambda n: (-_likeness(nodes, outlines[n]), n != "llama")):
        if len(found) == BASES_TRIED or _likeness(nodes, outlines[name]) <= 0:
            break
        if not _can_extend(whole, outlines[name]):
            continue
        # The shape of an inherited buffer may need a size that this model lacks.
        for buffers in (computed, set[str]()):
            extended = _extending(whole, name, outlines[name], buffers)
            if first_difference(extended, configs) is None:
                found.append(shortened(extended))
                break
    bare = {path: value for path, value in whole.items() if (path[-1], value) != ("@if", True)}
    return min([*found, bare], key=lambda document: len(as_text(document)))


def _nodes_of(document: Document) -> dict[str, bool]:
    """Whether each is a tensor."""
    nodes: dict[str, bool] = {}
    for section, *path in document:
        for end in range(1, len(path)) if section == "modules" else ():
            name = ".".join(path[:end])
            nodes[name] = nodes.get(name, False) or path[end] == "@shape"
    return nodes


def _likeness(nodes: dict[str, bool], outline: dict[str, Any]) -> float:
    """Each node that the base lacks takes a line to add, and a module takes less to remove."""
    theirs = outline["nodes"]
    stored = [n for n, node in theirs.items() if node["is_tensor"] and not node["is_computed"]]
    removed = {n.rpartition(".")[0] for n in stored if n not in nodes and not n.endswith(".bias")}
    return sum(name in nodes for name in stored) - len(removed) / 2


def _can_extend(whole: Document, outline: dict[str, Any]) -> bool:
    """Lists grow or are emptied, and a name keeps its kind."""
    nodes, theirs = _nodes_of(whole), outline["nodes"]
    return (
        all(set(outline[name]) <= set(whole.get((name,), outline[name])) for name in _LISTS)
        and all(theirs[name]["is_tensor"] == nodes[name] for name in nodes.keys() & theirs)
        and not any(("sizes", name) in whole for name in outline["splits"])
        and not any(("splits", name) in whole for name in outline["sizes"])
    )


def _extending(whole: Document, base: str, outline: dict[str, Any], computed: set[str]) -> Document:
    """Overrides all that is inherited."""
    document: Document = {("extends",): base}
    nodes, theirs = _nodes_of(whole), outline["nodes"]
    for name, node in theirs.items():
        path = ("modules", *name.split("."))
        parent = name.rpartition(".")[0]
        if name in nodes:
            document |= {(*path, "@tied_if"): False} if node["is_tied"] else {}
            document |= {(*path, "@extra"): 0} if node["has_extra"] else {}
        elif (parent in nodes or not parent) and not _only_computes(name, theirs, computed):
            document[path] = None
        flag = node["condition"]
        if re.fullmatch(r"\w+", flag) and ("sizes", flag) not in whole and flag != "labels":
            document.setdefault(("sizes", flag), whole.get((*path, "@if"), False))
    document |= {("defaults", name): None for name in outline["defaults"]}
    # The name of an inherited size would hide the config's key.
    definitions = " ".join(text for path, text in whole.items() if path[0] == "sizes")
    words = set(re.findall(r"\w+", re.sub(r"'[^']*'", "", definitions)))
    document |= {("sizes", name): name for name in sorted(words & set(outline["sizes"]))}
    document |= whole
    document |= _places_of_new(nodes, theirs)
    if document["base_prefix",] == outline["base_prefix"]:
        del document["base_prefix",]
    for name in _LISTS:
        own = [each for each in document.pop((name,), ()) if each not in outline[name]]
        if own or (outline[name] and (name,) not in whole):
            document[name,] = own or None
    document = _with_own_layouts_only(document, outline["layouts"])
    rank = {name: place for place, name in enumerate(_ORDER)}
    return dict(sorted(document.items(), key=lambda item: rank.get(item[0][0], len(rank))))


def _only_computes(name: str, theirs: dict[str, Any], computed: set[str]) -> bool:
    """Whether it may stay: it holds only buffers that the model has too, or nothing at all."""
    inside = [n for n in theirs if f"{n}.".startswith(f"{name}.") and theirs[n]["is_tensor"]]
    return all(theirs[each]["is_computed"] and each in computed for each in inside)


def _places_of_new(nodes: dict[str, bool], theirs: dict[str, Any]) -> Document:
    """Outside the layers, a device map follows the order of modules."""
    places: Document = {}
    names = [name for name in nodes if "{" not in name]
    for name in names:
        parent = name.rpartition(".")[0]
        siblings = [each for each in names if each.rpartition(".")[0] == parent]
        at = siblings.index(name)
        if name not in theirs and at > 0 and any(each in theirs for each in siblings[at:]):
            places[("modules", *name.split("."), "@after")] = siblings[at - 1].rpartition(".")[2]
    return places


def _with_own_layouts_only(document: Document, inherited: dict[str, list[str]]) -> Document:
    own = {path: value for path, value in document.items() if path[0] == "layouts"}
    rest = {path: value for path, value in document.items() if path not in own}
    if not own:
        return rest | ({("layouts",): None} if inherited else {})
    removed = {("layouts", IN_MEMORY, name): None for name in inherited.get(IN_MEMORY, ())}
    return rest | {("layouts", "*"): None, ("layouts", IN_MEMORY): {}} | removed | own


def _without_needless(document: Document, is_same: Callable[[Document], bool]) -> Document:
    def drop(paths: list[Path]) -> None:
        nonlocal document
        fewer = {path: value for path, value in document.items() if path not in paths}
        if is_same(fewer):
            document = fewer
        elif len(paths) > 1:
            drop(paths[: len(paths) // 2])
            drop(paths[len(paths) // 2 :])

    # What uses a name goes before what defines it.
    for section in ("layouts", "modules", "splits", "sizes", "sizes", "defaults"):
        least = 3 if section == "layouts" else 2
        paths = [p for p in document if p[0] == section and len(p) >= least and p[-1] != "@after"]
        if paths:
            drop(paths)
    return document
