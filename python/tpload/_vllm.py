"""`vllm serve MODEL --load-format tpload`. vLLM calls `register` through an entry point."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import tpload

if TYPE_CHECKING:
    import torch

# vLLM holds these exactly as tpload's `vllm` layout does. Others may reorder what they load.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
WEIGHT_FILES = ["*.safetensors", "*.json"]


def register() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    register_model_loader("tpload")(type("TploadModelLoader", (LoaderMethods, BaseModelLoader), {}))


class LoaderMethods:
    """What vLLM's BaseModelLoader leaves abstract."""

    load_config: Any

    def download_model(self, model_config: Any) -> None:
        self._find_checkpoint(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        from vllm.distributed import get_pp_group, get_tp_group

        if model_config.hf_config.model_type not in MODEL_TYPES or model_config.quantization:
            raise tpload.RequestError(
                f"--load-format tpload takes unquantised {', '.join(MODEL_TYPES)} models; "
                "use --load-format auto for this one"
            )
        filled = tpload.load_into(
            {name: each.data for name, each in model.named_parameters(remove_duplicate=False)},
            self._find_checkpoint(model_config),
            # Each stage loads on its own, so it must not mind the other stages' tensors.
            strict=get_pp_group().world_size == 1,
            group=get_tp_group().cpu_group,
            layout="vllm",
            **self.load_config.model_loader_extra_config,
        )
        tpload.disconnect()  # vLLM gives what is free now to its cache.
        if filled.missing:
            raise tpload.RequestError(f"the checkpoint lacks {', '.join(filled.missing)}")

    def _find_checkpoint(self, model_config: Any) -> str:
        name: str = getattr(model_config, "model_weights", None) or model_config.model
        if Path(name).exists():
            return name
        from huggingface_hub import snapshot_download

        return snapshot_download(
            name,
            revision=model_config.revision,
            cache_dir=self.load_config.download_dir,
            allow_patterns=WEIGHT_FILES,
            ignore_patterns=self.load_config.ignore_patterns,
        )
