"""vLLM's default loader, with tpload in the place of its file readers."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import vllm
from vllm import distributed
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import record_checkpoint_files

from tpload._engines.files import Files, find_files
from tpload._engines.notes import environment
from tpload._engines.reader import Reader, Seat, Weights, gpu_of

logger = init_logger("vllm.tpload")  # vLLM prints only the loggers under its own.

VLLM_KEYS = ("enable_weights_track", "enable_multithread_load", "num_threads")
ABOUT_EXPERTS = ("enable_expert_parallel", "enable_eplb", "expert_placement_strategy")
TIED_HEAD = (
    "the checkpoint has an lm_head.weight, which vLLM ties to the embedding; if they differ, pass "
    "--hf-overrides '{\"tie_word_embeddings\": false}'"
)


class TploadModelLoader(DefaultModelLoader):  # type: ignore[misc]
    local_expert_ids: set[int] | None
    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        settings = dict(load_config.model_loader_extra_config)
        # The base class finds and downloads the files, and knows only its own formats and keys.
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        usual.model_loader_extra_config = {k: settings.pop(k) for k in VLLM_KEYS if k in settings}
        super().__init__(usual)
        if threads := usual.model_loader_extra_config.get("num_threads"):
            settings.setdefault("threads", threads)
        self._reader = Reader("vLLM", settings, logger)
        self._model_config: Any = None

    def download_model(self, model_config: Any) -> None:
        self._follow_path(model_config)
        self._find(self.Source(model_config.model, model_config.revision))

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        self._follow_path(model_config)
        with self._reader.feeding(model, _seat(lambda: _circumstances(model_config))):
            super().load_weights(model, model_config)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: torch.nn.Module, **others: Any
    ) -> None:
        self.local_expert_ids = None  # Experts may have moved since the first load.
        with self._reader.feeding(model, _seat(None)):
            super().reload_model(vllm_config, model_config, model, **others)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        self._model_config = model_config
        yield from super().get_all_weights(model_config, model)

    def _follow_path(self, model_config: Any) -> None:
        """As `model_weights`, it holds until a reload names another place."""
        self._model_config = model_config
        if self._reader.path and _has_served_checkpoint(model_config):
            model_config.model_weights = self._reader.path

    def _get_weights_iterator(self, source: Any) -> Weights:
        self.counter_before_loading_weights = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        place = copy.copy(source)
        place.model_or_path = self._place_of(source)
        read_as_usual = functools.partial(super()._get_weights_iterator, place)
        if self.load_config.safetensors_load_strategy == "torchao":
            cause = "torchao's tensors are objects"
            self._reader.require_no_change(cause)
            self._reader.warn_of_own_reader(place.model_or_path, cause)
            yield from read_as_usual()
            return
        is_at_top = not source.prefix and not source.subfolder
        weights = self._reader.weights(
            self._find(source),
            are_the_models=is_at_top
            and self._is_the_models(source)
            and _has_served_checkpoint(self._model_config),
            is_unused=self._unused_in(source),
            read_as_usual=read_as_usual,
            prefix=source.prefix,
        )
        hf_config = getattr(self._model_config, "hf_config", None)
        is_tied = is_at_top and getattr(hf_config, "tie_word_embeddings", False)
        for name, tensor in weights:
            if is_tied and name == "lm_head.weight":  # vLLM unties only where it can look.
                logger.warning("tpload: %s", TIED_HEAD)
            yield name, tensor

    def _unused_in(self, source: Any) -> Any:
        # Ranks that get whole tensors stay in step, in case the loader has them talk.
        if self.local_expert_ids is None or not self._reader.is_recording:
            return source.is_unused_weight
        is_unused = source.is_unused_weight or (lambda name: False)
        return lambda name: is_unused(name) or should_skip_weight(name, self.local_expert_ids)

    def _is_the_models(self, source: Any) -> bool:
        return self._model_config is not None and source.model_or_path == self._model_config.model

    def _place_of(self, source: Any) -> str:
        elsewhere = self._is_the_models(source) and self._model_config.model_weights
        return str(elsewhere or source.model_or_path)

    def _find(self, source: Any) -> Files:
        name, patterns = self._place_of(source), source.allow_patterns_overrides
        # A revision belongs to the model's name.
        revision = source.revision if name == source.model_or_path else None

        def ask_vllm() -> tuple[str, list[str], str]:
            folder, found, _, index_name = self._prepare_weights(
                name, source.subfolder, revision, source.fall_back_to_pt, patterns
            )
            if self.load_config.release_weight_page_cache:
                record_checkpoint_files(found)
            return folder, found, index_name

        return find_files(name, source.subfolder, patterns, ask_vllm)


def _has_served_checkpoint(model_config: Any) -> bool:
    """A draft model gets the same settings, though it may have a checkpoint of its own."""
    if model_config.runner_type != "draft":
        return True
    speculation = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
    served = getattr(speculation, "target_model_config", None)
    return served is not None and model_config.model in (served.model, served.model_weights)


def _seat(circumstances: Callable[[], object] | None) -> Seat:
    group = distributed.get_tp_group()
    return Seat(group.cpu_group, gpu_of(group.device), circumstances)


def _circumstances(model_config: Any) -> object:
    parallel = get_current_vllm_config_or_none().parallel_config
    groups = (distributed.get_tp_group(), distributed.get_pp_group(), distributed.get_dp_group())
    return (
        vllm.__version__,
        model_config.hf_config.to_json_string(),
        model_config.quantization,
        [(each.rank_in_group, each.world_size) for each in groups],
        (parallel.rank, parallel.world_size, parallel.eplb_config.num_redundant_experts),
        [getattr(parallel, each) for each in ABOUT_EXPERTS],
        environment("VLLM_"),
    )
