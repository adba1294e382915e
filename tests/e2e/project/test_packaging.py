"""Each way to install tpload runs the main job, outside the checkout and in a clean environment."""

import os
import shutil
import site
import sys
from pathlib import Path

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_meta
from support.command import BUILD
from support.models import Llama
from support.programs import EXAMPLES, ROOT, mpirun, output_of
from support.reference import slices
from support.saved import read_ranks

pytestmark = pytest.mark.long

MODEL = Llama()
BUILD_SECONDS = 3600
PIP_OPTIONS = ["--no-deps", "--no-index", "--no-build-isolation"]
KEPT = ("PATH", "HOME", "CMAKE_", "CCACHE_", "CC", "CXX", "CUDA")


@pytest.fixture
def clean(tmp_path):
    """Runs a command in an empty folder, without the variables that could find the checkout."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(KEPT)}

    def run(*command, **variables):
        return output_of(
            *command, environment=kept | variables, cwd=tmp_path, deadline=BUILD_SECONDS
        )

    return run


@pytest.fixture
def python(clean, tmp_path):
    """A new environment that sees this one's torch. Its own packages come first."""
    clean(sys.executable, "-m", "venv", "--without-pip", "environment")
    [packages] = (tmp_path / "environment").glob("lib/*/site-packages")
    folders = [*site.getsitepackages(), *(p for p in sys.path if p.endswith("-packages"))]
    (packages / "outer.pth").write_text("\n".join(folders))
    return tmp_path / "environment" / "bin" / "python"


def assert_runs_main_job(clean, command, tmp_path):
    write_meta(tmp_path / "meta", MODEL, 2)
    clean(*mpirun(3), command, "load", "meta", "--device", "cpu", "--save", "saved")
    assert_ranks_hold(read_ranks(tmp_path / "saved"), slices(MODEL.meta_tensors(), MODEL, 3))


def assert_package_works(clean, python, tmp_path):
    assert_runs_main_job(clean, python.parent / "tpload", tmp_path)
    script = (
        "import tpload; weights = tpload.load('meta', device='cpu');"
        "print(list(weights['output.weight'].shape), open('/proc/self/maps').read())"
    )
    assert clean(*mpirun(2), python, "-c", script).count("[25, 96]") == 2
    ours = {word for word in clean(python, "-c", script).split() if "libtpload" in word}
    assert ours
    assert all(Path(library).is_relative_to(tmp_path) for library in ours)


def test_cmake_install(clean, tmp_path):
    clean("cmake", "--install", BUILD, "--prefix", "staged")
    prefix = (tmp_path / "staged").rename(tmp_path / "moved")
    assert_runs_main_job(clean, prefix / "bin" / "tpload", tmp_path)

    shutil.copytree(EXAMPLES, tmp_path / "project")
    clean("cmake", "-S", "project", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    clean("cmake", "--build", "built", "--target", "example_load")
    clean(prefix / "bin" / "tpload", "reshard", "meta", "hf", "--to", "hf")
    output = clean(*mpirun(3), "built/example_load", "hf", CUDA_VISIBLE_DEVICES="")
    assert output.count(f"[{MODEL.ffn // 3}, {MODEL.hidden}]") == 3
    assert str(BUILD) not in clean("ldd", "built/example_load", *prefix.glob("lib/*.so"))


def test_wheel(clean, python, tmp_path):
    clean(python, "-m", "pip", "wheel", *PIP_OPTIONS, ROOT, TPLOAD_BUILD_DIR=str(BUILD))
    clean(python, "-m", "pip", "install", *PIP_OPTIONS, "-I", *tmp_path.glob("tpload-*.whl"))
    assert_package_works(clean, python, tmp_path)
    [core] = python.parent.parent.glob("lib/*/site-packages/tpload/lib/libtpload_core.so")
    for line in clean("ldd", core).splitlines():
        if "libhwy" in line or "libsimdjson" in line:
            assert str(core.parent) in line


def test_pip_install_of_a_git_url(clean, python, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    clean(python, "-m", "pip", "install", *PIP_OPTIONS, "-I", f"git+{ROOT.as_uri()}")
    assert_package_works(clean, python, tmp_path)
