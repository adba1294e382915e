"""Builds the wheel as a user would, and installs it in fresh environments."""

import fcntl
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.command import BUILD, execute
from support.programs import ROOT, output_of

BUILD_SECONDS = 3600
# tests/install_long.sh makes it.
OLDEST = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpload" / "oldest"
BARE = [sys.executable, ROOT / "tests" / "kit" / "bare_machine.py"]
# ccache tells locales apart.
KEPT = ("PATH", "HOME", "LANG", "LC_", "CMAKE_", "CC", "CXX", "PIP_", "SSL_", "REQUESTS_")
PACKAGE_FOLDERS = "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\\n')"


def clean_variables():
    """Without those that could find the checkout, or that choose a CUDA toolkit."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(KEPT) or name.lower().endswith("_proxy")
    }


def require_bare_machine():
    if (trial := execute([*BARE, "true"], os.environ, 60)).status != 0:
        pytest.skip(f"cannot make the namespaces: {trial.stderr}")


class Environment:
    """A new virtual environment in `home`, where its commands also run."""

    def __init__(self, home, python=sys.executable):
        self.home, self._outer = home, python
        self.bin = home / "environment" / "bin"
        self.python, self.tpload = self.bin / "python", self.bin / "tpload"
        self.run(python, "-m", "venv", "--without-pip", "environment")
        [self.packages] = self.bin.parent.glob("lib/*/site-packages")

    def run(self, *command, **variables):
        """The standard output of a command that must succeed."""
        variables = clean_variables() | variables
        return output_of(*command, environment=variables, cwd=self.home, deadline=BUILD_SECONDS)

    def attempt(self, *command, **variables):
        return execute(command, clean_variables() | variables, BUILD_SECONDS, cwd=self.home)

    def pip(self, *arguments):
        return [sys.executable, "-m", "pip", "--python", self.python, *arguments]

    def borrow_packages(self):
        """From now on it sees the torch of the Python that made it. Its own packages come first."""
        (self.packages / "outer.pth").write_text(self.run(self._outer, "-c", PACKAGE_FOLDERS))
        return self

    def install(self, wheel):
        # The first in spite of a borrowed tpload, and the second for what the wheel depends on.
        self.run(*self.pip("install", "--no-deps", "--ignore-installed", wheel))
        self.run(*self.pip("install", wheel))
        return self


def cached_build(environment, sources, *arguments):
    """Runs pip, with the compiler and the units of build/, whose objects ccache may have."""
    cache = (BUILD / "CMakeCache.txt").read_text()
    options = ["-DTPLOAD_LARGE_UNITS=ON"] if "TPLOAD_LARGE_UNITS:BOOL=ON" in cache else []
    if shutil.which("ccache"):
        options.append("-DCMAKE_CXX_COMPILER_LAUNCHER=ccache")
    environment.run(
        *["env", f"TMPDIR={environment.home}"],
        *environment.pip(*arguments, "--no-deps"),
        CCACHE_BASEDIR=str(sources),
        CMAKE_ARGS=" ".join(options),
        CXX=re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", cache)[1],
        SKBUILD_BUILD_DIR="build-wheel",
    )


def build_once(folder):
    """The first of pytest's workers to ask builds it, in an environment with no torch."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            shutil.rmtree(ROOT / "build-wheel", ignore_errors=True)
            cached_build(Environment(folder), ROOT, "wheel", ROOT)
    [wheel] = folder.glob("*.whl")
    return wheel
