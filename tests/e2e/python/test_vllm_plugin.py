"""What the vLLM plug-in does about other versions of vLLM, which stand-ins play here."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

import tpload

LOADERS = "vllm.model_executor.model_loader"
OURS = "tpload._engines.vllm_loader"


class DefaultModelLoader:
    def __init__(self, load_config):
        self.load_config = load_config

    class Source:
        def __init__(
            self, model_or_path, subfolder, allow_patterns_overrides, is_unused_weight
        ): ...

    def _get_weights_iterator(self, source): ...

    def _prepare_weights(self, subfolder, revision, fall_back_to_pt, allow_patterns_overrides): ...

    def get_all_weights(self, model_config, model): ...

    def load_weights(self, model, model_config): ...


@pytest.fixture
def registered(monkeypatch):
    """registered(version, default loader) gives a function that makes our loader."""

    def register(version, default=DefaultModelLoader):
        registry = {}
        modules = {
            "vllm": {"__version__": version, "distributed": None},
            "vllm.config": {
                "get_current_vllm_config_or_none": None,
                "VllmConfig": SimpleNamespace(try_verify_and_update_config=lambda config: None),
            },
            "vllm.logger": {"init_logger": lambda name: None},
            LOADERS: {"register_model_loader": lambda n: lambda c: registry.setdefault(n, c)},
            f"{LOADERS}.base_loader": {"BaseModelLoader": object},
            f"{LOADERS}.default_loader": {"DefaultModelLoader": default},
            f"{LOADERS}.ep_weight_filter": {"should_skip_weight": None},
            f"{LOADERS}.weight_utils": {"record_checkpoint_files": None},
        }
        for name, members in modules.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
        [plugin] = importlib.metadata.entry_points(group="vllm.general_plugins", name="tpload")
        plugin.load()()
        return lambda **extra: registry["tpload"](SimpleNamespace(model_loader_extra_config=extra))

    yield register
    sys.modules.pop(OURS, None)


@pytest.mark.filterwarnings("error")
def test_an_untested_version_warns_only_when_the_format_is_chosen(registered):
    registered("0.36.2")()
    make = registered("0.37.0")
    with pytest.warns(tpload.LoadWarning, match=r"tested with vLLM 0\.36, and this is 0\.37\.0"):
        make()


def test_a_moved_interface_fails_only_when_the_format_is_chosen(registered):
    class Moved(DefaultModelLoader):
        def _get_weights_iterator(self, files): ...

    make = registered("0.40.0", Moved)
    with pytest.raises(tpload.Error, match=r"_get_weights_iterator takes no source.*format auto"):
        make()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"stagin": "1GiB"}, "did you mean 'staging'"),
        ({"staging": "1KiB"}, "at least 1MiB"),
        ({"path": 3}, "path must be a folder, a file or an address"),
        ({"record": "no"}, "record must be true or false"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_built(extra, message, registered):
    with pytest.raises((TypeError, tpload.RequestError), match=message):
        registered("0.36.0")(**extra)
