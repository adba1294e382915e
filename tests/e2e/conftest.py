import functools
import sys

import pytest
import torch

pytest.register_assert_rewrite("support")

from support import devices, loading  # noqa: E402
from support.wheel import OLDEST, Environment, build_once  # noqa: E402

torch.set_num_threads(1)  # The cores are for the ranks.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("too slow for every commit: run with --long")


@pytest.fixture(params=["cpu", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return devices.CPU
    return devices.stand_in() if request.param == "stand-in" else devices.gpu()


@pytest.fixture
def folder(tmp_path):
    """A place for the checkpoint."""
    return tmp_path / "checkpoint"


@pytest.fixture
def load(tmp_path):
    """load(checkpoint, *options, ranks=1, device=CPU) must succeed, and gives a Loaded."""
    return functools.partial(loading.load_and_save, tmp_path)


@pytest.fixture(scope="session")
def wheel(request, tmp_path_factory):
    """The file that `pip wheel .` gives. For long tests only."""
    base = tmp_path_factory.getbasetemp()
    return build_once((base.parent if hasattr(request.config, "workerinput") else base) / "wheel")


@pytest.fixture(params=["oldest", "newest"])
def installed(request, wheel, tmp_path):
    """A fresh Environment in tmp_path with the wheel, beside that torch and transformers."""
    python = OLDEST / "bin" / "python" if request.param == "oldest" else sys.executable
    if request.param == "oldest" and not any(OLDEST.glob("lib/*/site-packages/torch")):
        pytest.skip("no Python 3.12 with torch 2.11; tests/install_long.sh makes one")
    return Environment(tmp_path, python).borrow_packages().install(wheel)
