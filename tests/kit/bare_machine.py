"""Runs a command as on a bare GPU machine: bare_machine.py [--without-tools] COMMAND...

It gets no network and no privileges, and a /usr without all that a kit is to bring. Only its own
namespaces change. --without-tools also takes away the compilers and the CUDA toolkit.
"""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from kit.contents import Contents
from kit.pack import shared_libraries_among

ALSO_ABSENT = ["apt", "ccache", "libopenmpi-dev", "libopenmpi3", "libopenmpi3t64", "openmpi-bin"]
NEEDED_BY_THE_COMPILER = {"zlib1g"}
INSIDE = """set -e
ip link set lo up
mount -t overlay overlay -o "ro,lowerdir=$0:/usr" /usr
exec unshare --map-user=1000 --map-group=1000 "$@"
"""


def dpkg_query(*words):
    # A package that is not installed has nothing to hide.
    return subprocess.run(["dpkg-query", *words], capture_output=True, text=True).stdout


def absent_packages():
    """With their shared libraries, or a wrong run path would go unnoticed."""
    packages = Contents.wanted().debian
    libraries = shared_libraries_among(dpkg_query("-W", "-f", "${Depends}\\n", *packages))
    return sorted({*packages, *libraries, *ALSO_ABSENT} - NEEDED_BY_THE_COMPILER)


def files_of(packages):
    listed = dpkg_query("-L", *packages)
    paths = [Path(line) for line in listed.splitlines() if line.startswith("/")]
    real = {path.parent.resolve() / path.name for path in paths if not path.is_dir()}
    return [path for path in real if path.is_relative_to("/usr")]


def tools():
    programs = [Path("/usr/bin", name) for name in ["cc", "c++", "gcc", "g++", "nvcc"]]
    return [*programs, *Path("/usr/local").glob("cuda*"), *Path("/usr/local/bin").glob("nvcc")]


def main(command):
    hidden = files_of(absent_packages())
    if command[0] == "--without-tools":
        hidden, command = hidden + tools(), command[1:]
    with tempfile.TemporaryDirectory() as layer:
        Path(layer).chmod(0o755)
        for path in hidden:
            whiteout = layer / path.relative_to("/usr")
            whiteout.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(whiteout, stat.S_IFCHR)
        namespaces = ["--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        return subprocess.run(
            ["unshare", *namespaces, "sh", "-c", INSIDE, layer, *command]
        ).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
