"""`vllm serve MODEL --load-format tpload`. vLLM calls `register` through an entry point.

It does so whatever the load format, so nothing here may fail or warn until ours is chosen.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from tpload._engines.versions import misfit, require_interface, warn_if_untested

FORMAT = "tpload"
TESTED = "0.36"
INTERFACE = {
    "Source": ("model_or_path", "subfolder", "allow_patterns_overrides", "is_unused_weight"),
    "_get_weights_iterator": ("source",),
    "_prepare_weights": ("subfolder", "revision", "fall_back_to_pt", "allow_patterns_overrides"),
    "get_all_weights": ("model_config", "model"),
    "load_weights": ("model", "model_config"),
}


def register() -> None:
    import vllm
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    version, problem = vllm.__version__, None
    try:
        base = _loader_class()
        _admit_object_stores()
    except (ImportError, AttributeError) as error:
        base, problem = BaseModelLoader, error

    def new(cls: Any, *_: object, **__: object) -> Any:
        if problem is not None:
            raise misfit("vLLM", version, TESTED, problem)
        warn_if_untested("vLLM", version, TESTED)
        return object.__new__(cls)

    members = {"__new__": new, "__module__": __name__}
    register_model_loader(FORMAT)(type("TploadModelLoader", (base,), members))


def register_transfer() -> None:
    # If the factory has moved, vLLM says that it has no such method. It may call us twice.
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        module = "tpload._engines.vllm_transfer"
        WeightTransferEngineFactory.register_engine(FORMAT, module, "TploadTransferEngine")


def _loader_class() -> type:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    require_interface(DefaultModelLoader, INTERFACE)
    from tpload._engines.vllm_loader import TploadModelLoader

    return TploadModelLoader


def _admit_object_stores() -> None:
    """vLLM refuses weights at s3:// unless the load format is on a list of its own."""
    from vllm.config import VllmConfig

    verify = VllmConfig.try_verify_and_update_config

    @functools.wraps(verify)
    def verify_all_but_the_address(config: Any) -> Any:
        if config.load_config.load_format != FORMAT or config.model_config is None:
            return verify(config)
        address, config.model_config.model_weights = config.model_config.model_weights, ""
        try:
            return verify(config)
        finally:
            config.model_config.model_weights = address

    VllmConfig.try_verify_and_update_config = verify_all_but_the_address
