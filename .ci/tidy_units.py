"""Prints clang-tidy's arguments for each of its runs, a line for each, the longest runs first.

A run spends much of its time parsing the standard headers, so the core's parts share two runs.
Names in anonymous namespaces must therefore differ within each group.
"""

import json
import shlex
from pathlib import Path

GROUPS = [
    ["checkpoint", "placement", "load", "planning", "verify", "save", "doctor", "api"],
    ["core", "io", "device", "formats", "model", "plan", "engine", "job"],
]

files = {entry["file"] for entry in json.loads(Path("build/compile_commands.json").read_text())}
for group in GROUPS:
    endings = tuple(f"/tpload_core.dir/Unity/unity_{part}_cxx.cxx" for part in group)
    first, *others = sorted(file for file in files if file.endswith(endings))
    files -= {first, *others}
    print(shlex.join([first, *(f"--extra-arg=-include{other}" for other in others)]))
for file in sorted(files):
    print(shlex.quote(file))
