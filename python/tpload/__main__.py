"""The `tpload` command, which the package carries as a program of its own."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(Path(__file__).parent / "bin" / "tpload", ["tpload", *sys.argv[1:]])


if __name__ == "__main__":
    main()
