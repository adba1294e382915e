"""Times whole processes on a tiny checkpoint."""

import subprocess
import sys
import time
from pathlib import Path

IMPORT_TORCH = 'python -c "import torch"'


def time_startup(tpload: Path, tiny: Path, device: str, repeats: int) -> dict[str, list[float]]:
    commands = {
        "tpload inspect": [str(tpload), "inspect", str(tiny)],
        "tpload plan": [str(tpload), "plan", str(tiny), "--tp", "2"],
        "tpload load": [str(tpload), "load", str(tiny), "--device", device],
        IMPORT_TORCH: [sys.executable, "-c", "import torch"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            start = time.monotonic()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds[name].append(time.monotonic() - start)
    return seconds
