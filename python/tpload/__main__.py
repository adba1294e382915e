"""The `tpload` command, which the package carries as a program of its own."""

import os
import runpy
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from tpload import _native


def _describe_torch() -> dict[str, str]:
    """For src/cli/followed_torch.cpp. Importing torch would take seconds."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return {}
    folder = Path(torch.origin).parent
    variables = {}
    if (version := folder / "version.py").exists():
        variables["TPLOAD_TORCH_VERSION"] = runpy.run_path(str(version))["__version__"]
    if (nccl := folder.parent / "nvidia" / "nccl" / "lib" / "libnccl.so.2").exists():
        variables["TPLOAD_NCCL_LIBRARY"] = str(nccl)
    return variables


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    # Beside the extension, since an editable install leaves this file in the sources.
    program = Path(_native.__file__).parent / "bin" / "tpload"
    os.execve(program, ["tpload", *sys.argv[1:]], _describe_torch() | os.environ)


if __name__ == "__main__":
    main()
