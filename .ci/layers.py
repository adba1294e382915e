"""Checks that the includes under src/ point only down. docs/contributing.md lists the floors."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
FLOORS = [
    ["core"],
    ["store", "device", "transport", "system"],
    ["formats", "model"],
    ["checkpoint"],
    ["placement"],
    ["schedule"],
    ["engine", "job"],
    ["pipeline"],
    ["operations"],
    ["backends"],
    ["cli", "api", "python"],
]
FLOOR_OF = {folder: number for number, folders in enumerate(FLOORS) for folder in folders}

# What a folder must not know of, though it lies below.
DESCRIBING = {"formats", "model"}
UNKNOWN_TO = {
    "engine": DESCRIBING,
    "job": DESCRIBING,
    "backends": DESCRIBING | {"checkpoint", "placement", "schedule", "pipeline", "operations"},
}


def objection(user: Path, used: Path) -> str | None:
    ours, theirs = user.parts[0], used.parts[0]
    if ours not in FLOOR_OF or theirs not in FLOOR_OF:
        return "its folder is on no floor"
    if used.parts[:2] == ("store", "local") and ours == "engine":
        return "the engine reads through the store's interface alone"
    if ours == theirs == "operations" and user.parts[1] != used.parts[1]:
        return None if used.stem == used.parts[1] else "that is another operation's inside"
    if ours != theirs and FLOOR_OF[theirs] >= FLOOR_OF[ours]:
        return f"{theirs} is not below {ours}"
    return f"{ours} must know nothing of {theirs}" if theirs in UNKNOWN_TO.get(ours, ()) else None


def main() -> int:
    faults = [
        f"src/{path.relative_to(SOURCE)}: includes {used}, but {why}"
        for path in sorted(SOURCE.glob("*/**/*.*"))
        for used in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        if (why := objection(path.relative_to(SOURCE), Path(used)))
    ]
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
