"""`sglang serve --load-format tpload`. SGLang calls `register` through an entry point.

It does so in every process and whatever the load format, so nothing here may warn, or import its
models, until ours is chosen. SGLang has no registry of loaders, only hooks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tpload._engines.versions import misfit, require_interface, warn_if_untested

FORMAT = "tpload"
TESTED = "1.0"
SGLANG_KEYS = ("enable_multithread_load", "num_threads", "max_inflight_bytes")
INTERFACE = {
    "Source": ("model_or_path", "allow_patterns_overrides", "safetensors_index_file"),
    "_filter_mtp_weights": ("weights_iterator", "prefix", "draft_model_idx"),
    "_get_weights_iterator": ("source",),
    "_prepare_weights": ("revision", "fall_back_to_pt", "safetensors_index_file"),
    "load_weights": ("model", "model_config"),
    "load_weights_and_postprocess": ("model", "weights", "target_device"),
    "load_weights_only": ("model", "weights", "target_device", "validate_complete"),
    "postprocess_weights": ("model", "target_device"),
}


class ExtraConfig(dict[str, Any]):
    """SGLang's own keys. Ours travel beside them, also into copies of a LoadConfig."""

    ours: dict[str, Any]


def register() -> None:
    from sglang.srt.server_args import add_load_format_choices

    add_load_format_choices([FORMAT])
    _hook("configs.load_config.LoadConfig._verify_load_format", _verify_load_format)
    _hook("arg_groups.model_path_hook.handle_load_format", _keep_load_format)


def _hook(target: str, around: Callable[..., Any]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"sglang.srt.{target}", around, HookType.AROUND)


def _keep_load_format(handle_load_format: Callable[[Any], None], server_args: Any) -> None:
    """For a model at s3://, SGLang would put a format of its own in the place of ours."""
    is_ours = server_args.load_format == FORMAT
    handle_load_format(server_args)
    if is_ours:
        from sglang.srt.arg_groups.model_path_hook import declare_resolution

        declare_resolution(server_args, "_handle_load_format", load_format=FORMAT)


def _verify_load_format(verify: Callable[[Any], None], config: Any) -> None:
    """The format becomes `auto`, since SGLang reads adapters and the like by the same config."""
    if isinstance(config.load_format, str) and config.load_format.lower() == FORMAT:
        _install_loader()
        given = dict(config.model_loader_extra_config or {})
        extra = ExtraConfig({key: given.pop(key) for key in SGLANG_KEYS if key in given})
        extra.ours = given
        config.load_format, config.model_loader_extra_config = "auto", extra
    verify(config)


@functools.cache
def _install_loader() -> None:
    import sglang

    try:
        from sglang.srt.model_loader import loader, utils
        from sglang.srt.plugins.hook_registry import HookRegistry

        require_interface(loader.DefaultModelLoader, INTERFACE)
        from tpload._engines import sglang_loader

        def get_loader(get_usual: Any, load_config: Any, model_config: Any = None) -> Any:
            usual, extra = (
                get_usual(load_config, model_config),
                load_config.model_loader_extra_config,
            )
            if not isinstance(extra, ExtraConfig):
                return usual
            return sglang_loader.in_place_of(usual, extra.ours, model_config)

        before = loader.get_model_loader, utils.should_async_load
        _hook("model_loader.loader.get_model_loader", get_loader)
        _hook("model_loader.utils.should_async_load", sglang_loader.stay_on_this_thread)
        HookRegistry.apply_hooks()  # It only logs a failure.
        if loader.get_model_loader in before or utils.should_async_load in before:
            raise AttributeError("its get_model_loader or should_async_load takes no more hooks")
    except (ImportError, AttributeError) as problem:
        raise misfit("SGLang", sglang.__version__, TESTED, problem) from problem
    warn_if_untested("SGLang", sglang.__version__, TESTED)
