"""Rewrites the tables of architectures.md from the architectures that the tpload package holds."""

import json
import re
from pathlib import Path
from typing import Any

from tpload import _native

PAGE = Path(__file__).with_name("architectures.md")
DESCRIBED = PAGE.parents[1] / "configs" / "described"


def quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def row(outline: dict[str, Any]) -> str:
    nodes = outline["nodes"].values()
    has = {
        "experts": any(node["holds_experts"] for node in nodes),
        "MTP": any(node["is_optional"] or node["has_extra"] for node in nodes),
        "parts": outline["has_parts"],
    }
    cells = [
        quoted(outline["model_types"]) + " \N{DAGGER}" * outline["is_complete"],
        ", ".join(name for name, is_there in has.items() if is_there),
        quoted(sorted({re.sub(r"(?<=^megatron)_.*", "", name) for name in outline["layouts"]})),
    ]
    return f"| {' | '.join(cells)} |\n"


def tables() -> dict[str, str]:
    outlines = dict(sorted(json.loads(_native.outlines()).items()))
    described = {path.stem for path in DESCRIBED.glob("*.json")}
    by_hand = [row(each) for name, each in outlines.items() if name not in described]
    kinds: dict[bool, list[str]] = {False: [], True: []}
    for name in sorted(described):
        has_experts = any(node["holds_experts"] for node in outlines[name]["nodes"].values())
        kinds[has_experts] += outlines[name]["model_types"]
    return {
        "written": "| `model_type` | Has | Layouts besides `hf` |\n|---|---|---|\n"
        + "".join(by_hand),
        "described": "| Kind | `model_type` |\n|---|---|\n"
        f"| Dense | {quoted(kinds[False])} |\n| With experts | {quoted(kinds[True])} |\n",
    }


def page_with_tables() -> str:
    text = PAGE.read_text(encoding="utf-8")
    for name, table in tables().items():
        mark = f"<!-- {name}: made by list_families.py -->\n"
        before, after = text.split(mark)
        text = before + mark + table + re.sub(r"\A(\|.*\n)*", "", after)
    return text


if __name__ == "__main__":
    PAGE.write_text(page_with_tables(), encoding="utf-8")
