"""Watches a rank from inside, and plays a machine for it: see tests/cluster/spy.cpp."""

from dataclasses import dataclass
from pathlib import Path

from support.command import BUILD

SPY = {"LD_PRELOAD": BUILD / "cluster" / "libspy.so"}


@dataclass
class Event:
    kind: str
    on_main_thread: bool
    cpus: set
    offset: int
    size: int
    path: Path


def events_in(log, kind):
    events = []
    for line in log.read_text().splitlines():
        name, main, cpus, offset, size, path = line.split(" ", 5)
        if name == kind:
            cpus = set(map(int, cpus.split(",")))
            events.append(Event(name, main == "1", cpus, int(offset), int(size), Path(path)))
    return events


def machine_with(root, files):
    """The environment of a rank that finds these texts at these paths under /sys and /proc."""
    for path, text in files.items():
        file = root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    return SPY | {"SPY_ROOT": root}
