"""Each way to install tpload runs the main job, outside the checkout and in a clean environment."""

import shutil
from pathlib import Path

import pytest

from support.bits import assert_ranks_hold
from support.checkpoints import write_meta
from support.command import BUILD
from support.models import Llama
from support.programs import EXAMPLES, ROOT, mpirun
from support.reference import slices
from support.saved import read_ranks
from support.wheel import Environment, cached_build

pytestmark = pytest.mark.long

MODEL = Llama()
WITHOUT_ISOLATION = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def fresh(tmp_path):
    return Environment(tmp_path)


def assert_runs_main_job(fresh, command):
    write_meta(fresh.home / "meta", MODEL, 2)
    fresh.run(*mpirun(3), command, "load", "meta", "--device", "cpu", "--save", "saved")
    assert_ranks_hold(read_ranks(fresh.home / "saved"), slices(MODEL.meta_tensors(), MODEL, 3))


def assert_package_works(fresh):
    assert_runs_main_job(fresh, fresh.tpload)
    script = (
        "import tpload; weights = tpload.load('meta', device='cpu');"
        "print(list(weights['output.weight'].shape), open('/proc/self/maps').read())"
    )
    assert fresh.run(*mpirun(2), fresh.python, "-c", script).count("[25, 96]") == 2
    mapped = fresh.run(fresh.python, "-c", script).split()
    for library in ["libtpload", "libsimdjson"]:
        paths = {Path(word) for word in mapped if library in word}
        assert paths
        assert all(path.is_relative_to(fresh.packages) for path in paths)


def test_cmake_install(fresh, tmp_path):
    fresh.run("cmake", "--install", BUILD, "--prefix", "staged")
    prefix = (tmp_path / "staged").rename(tmp_path / "moved")
    assert_runs_main_job(fresh, prefix / "bin" / "tpload")

    shutil.copytree(EXAMPLES, tmp_path / "project")
    fresh.run("cmake", "-S", "project", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    fresh.run("cmake", "--build", "built", "--target", "example_load")
    fresh.run(prefix / "bin" / "tpload", "reshard", "meta", "hf", "--to", "hf")
    output = fresh.run(*mpirun(3), "built/example_load", "hf", CUDA_VISIBLE_DEVICES="")
    assert output.count(f"[{MODEL.ffn // 3}, {MODEL.hidden}]") == 3
    assert str(BUILD) not in fresh.run("ldd", "built/example_load", *prefix.glob("lib/*.so"))


def test_a_wheel_of_an_existing_build(fresh, tmp_path):
    fresh.borrow_packages()
    fresh.run(*fresh.pip("wheel", *WITHOUT_ISOLATION, ROOT), TPLOAD_BUILD_DIR=str(BUILD))
    [wheel] = tmp_path.glob("tpload-*.whl")
    assert_package_works(fresh.install(wheel))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TPLOAD_BUILD_DIR": "absent"}, "unset it"),
        ({"CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"}, "-DTPLOAD_WITH_MPI=OFF"),
        ({"CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"}, "-DTPLOAD_WITH_CUDA=OFF"),
    ],
    ids=["no build", "no MPI", "no CUDA"],
)
def test_a_wheel_that_would_lack_a_part_is_refused(fresh, variables, words):
    outcome = fresh.attempt(*fresh.pip("wheel", "--no-deps", ROOT), **variables)
    assert outcome.status != 0
    assert words in " ".join(outcome.stderr.split())


@pytest.mark.parametrize("isolated", [True, False], ids=["isolated", "not isolated"])
def test_pip_install_of_a_git_url(fresh, isolated):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    options = []
    if not isolated:
        fresh.borrow_packages()
        options = [*WITHOUT_ISOLATION, "--ignore-installed"]
    cached_build(fresh, fresh.home, "install", *options, f"git+{ROOT.as_uri()}")
    assert_package_works(fresh.borrow_packages())
