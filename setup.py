"""Builds the Python package with CMake, against the torch of the interpreter that runs this.

CMAKE_ARGS adds options. TPLOAD_BUILD_DIR names a configured build to take the binaries from.
"""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
[VERSION] = re.findall(r"project\(tpload VERSION (\S+)", (SOURCE / "CMakeLists.txt").read_text())


def cmake(*arguments: str | Path) -> None:
    subprocess.run(["cmake", *arguments], check=True)


def configure(folder: Path) -> None:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit(
            "tpload is built against your own torch, and sees none: install torch first, then "
            "pass --no-build-isolation to pip"
        )
    (folder / "CMakeCache.txt").unlink(missing_ok=True)  # It may remember another torch.
    cmake(
        f"-S{SOURCE}",
        f"-B{folder}",
        "-DCMAKE_UNITY_BUILD=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
    )


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = Path(os.environ.get("TPLOAD_BUILD_DIR") or self.build_temp).resolve()
        if not os.environ.get("TPLOAD_BUILD_DIR"):
            configure(folder)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        cmake("--build", folder, "--target", "tpload_wheel_parts", "--parallel", jobs)
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        for component in ("runtime", "python"):
            cmake("--install", folder, "--prefix", module.parent, "--component", component)
        if not module.exists():
            raise SystemExit(
                f"{folder} has no extension for {sys.executable}: install this Python's headers "
                "(python3-dev) and, unless torch brings them, those of pybind11"
            )


setup(
    version=VERSION,
    ext_modules=[Extension("tpload._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    options={"build": {"build_base": "build-python"}},  # build/ is CMake's.
)
