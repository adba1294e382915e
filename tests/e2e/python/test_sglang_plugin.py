"""What the SGLang plug-in does about other versions of SGLang, which stand-ins play here."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

import tpload
from tpload import _engines, _sglang


class DefaultModelLoader:
    """Takes any argument that the plug-in relies on."""


for _name, _arguments in _sglang.INTERFACE.items():
    setattr(DefaultModelLoader, _name, staticmethod(eval(f"lambda {', '.join(_arguments)}: None")))


@pytest.fixture
def registered(monkeypatch):
    """registered(version, default loader) gives a function that verifies a LoadConfig."""

    def register(version, default=DefaultModelLoader):
        hooks, choices = {}, []
        loader = SimpleNamespace(DefaultModelLoader=default, get_model_loader="usual")
        utils = SimpleNamespace(should_async_load="usual")

        def apply_hooks():
            loader.get_model_loader = hooks["get_model_loader"]
            utils.should_async_load = hooks["should_async_load"]

        registry = SimpleNamespace(
            register=lambda target, hook, _: hooks.update({target.split(".")[-1]: hook}),
            apply_hooks=apply_hooks,
        )
        modules = {
            "sglang": {"__version__": version},
            "sglang.srt.server_args": {"add_load_format_choices": choices.extend},
            "sglang.srt.model_loader": {"loader": loader, "utils": utils},
            "sglang.srt.plugins.hook_registry": {
                "HookRegistry": registry,
                "HookType": SimpleNamespace(AROUND=None),
            },
        }
        for name, members in modules.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
        ours = SimpleNamespace(stay_on_this_thread=None)
        monkeypatch.setattr(_engines, "sglang_loader", ours, raising=False)
        _sglang._install_loader.cache_clear()
        [plugin] = importlib.metadata.entry_points(group="sglang.srt.plugins", name="tpload")
        plugin.load()()
        assert choices == ["tpload"]

        def verify(load_format):
            config = SimpleNamespace(load_format=load_format, model_loader_extra_config={})
            hooks["_verify_load_format"](lambda config: None, config)

        return verify

    return register


@pytest.mark.filterwarnings("error")
def test_an_untested_version_warns_only_when_the_format_is_chosen(registered):
    registered("1.0.7")("tpload")
    verify = registered("1.1.0")
    verify("auto")
    with pytest.warns(tpload.LoadWarning, match=r"tested with SGLang 1\.0, and this is 1\.1\.0"):
        verify("tpload")


def test_a_moved_interface_fails_only_when_the_format_is_chosen(registered):
    class Moved(DefaultModelLoader):
        def _get_weights_iterator(self, files): ...

    verify = registered("2.0.0", Moved)
    verify("auto")
    with pytest.raises(tpload.Error, match=r"_get_weights_iterator takes no source.*format auto"):
        verify("tpload")
