"""An architecture file as a flat list of entries, any of which can be left out."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

Path: TypeAlias = tuple[str, ...]
Document: TypeAlias = dict[Path, Any]
"""Values by their keys from the top of the file down, in the file's order."""

WIDEST_LINE = 120


def _tree(document: Document) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for (*path, leaf), value in document.items():
        holder = root
        for step in path:
            holder = holder.setdefault(step, {})
        holder[leaf] = dict(value) if isinstance(value, dict) else value
    return root


def nested(dotted: dict[str, Any]) -> dict[str, Any]:
    return _tree({tuple(name.split(".")): value for name, value in dotted.items()})


def as_json(document: Document) -> dict[str, Any]:
    root = _tree(document)
    if "modules" in root:
        root["modules"] = _shortened(root["modules"])
    return root


def _shortened(node: Any) -> Any:
    if node is None:
        return None
    if "@shape" in node and node.keys() <= {"@shape", "@if"} and node.get("@if", True) is True:
        return node["@shape"]
    short = {}
    for name, child in sorted(node.items(), key=lambda item: not item[0].startswith("@")):
        child = child if name.startswith("@") else _shortened(child)
        while isinstance(child, dict) and len(child) == 1 and not min(child).startswith("@"):
            [(inner, child)] = child.items()
            name = f"{name}.{inner}"
        short[name] = child
    return short


def as_text(document: Document) -> str:
    return _laid_out(as_json(document), "", WIDEST_LINE) + "\n"


def _laid_out(value: Any, indent: str, taken: int) -> str:
    """On one line if it fits behind `taken` characters."""
    line = json.dumps(value)
    if taken + len(line) < WIDEST_LINE or not isinstance(value, dict):
        return line
    inner = indent + "  "
    lines = []
    for name, member in value.items():
        start = f"{inner}{json.dumps(name)}: "
        lines.append(start + _laid_out(member, inner, len(start)))
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
