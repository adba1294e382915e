import functools

import pytest
import torch

pytest.register_assert_rewrite("support")

from support import devices, loading  # noqa: E402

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
