"""SGLang's default loader, with tpload in the place of its file readers."""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Callable
from typing import Any

import sglang
import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.model_loader import loader as usual
from sglang.srt.model_loader.weight_utils import maybe_add_mtp_safetensors
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from tpload._engines.files import Files, find_files
from tpload._engines.notes import environment
from tpload._engines.reader import Reader, Seat, Weights, gpu_of
from tpload._engines.recorder import is_recording
from tpload._errors import RequestError
from tpload._sglang import FORMAT, SGLANG_KEYS

logger = logging.getLogger("sglang.tpload")

MESH = ("tp", "pp", "moe_ep", "moe_tp", "attn_tp")


class TploadModelLoader(usual.DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any, settings: dict[str, Any], model_config: Any) -> None:
        super().__init__(load_config)
        if threads := load_config.model_loader_extra_config.get("num_threads"):
            settings = {"threads": threads} | settings
        self._reader = Reader("SGLang", settings, logger)
        self._model_config = model_config
        self._is_update = True

    def download_model(self, model_config: Any) -> None:
        self._follow_path(model_config)
        self._find(self.Source.init_new(model_config, None))

    def load_weights(self, *, model_config: Any, **others: Any) -> torch.nn.Module:
        self._follow_path(model_config)
        self._is_update = False
        model: torch.nn.Module = super().load_weights(model_config=model_config, **others)
        return model

    def load_weights_and_postprocess(
        self, model: torch.nn.Module, weights: Weights, target_device: torch.device
    ) -> None:
        """`update_weights_from_disk` comes straight here."""
        circumstances = None if self._is_update else self._circumstances
        seat = Seat(self._group(), gpu_of(target_device), circumstances)
        # Elastic experts are read again by name, and the rest of the model stays.
        is_whole = not self._is_elastic_update()
        with self._reader.feeding(model, seat):
            self.load_weights_only(model, weights, target_device, validate_complete=is_whole)
        self.postprocess_weights(model, target_device)

    def _is_elastic_update(self) -> bool:
        return self._is_update and get_exec().moe.elastic_ep_backend is not None

    def _group(self) -> Any:
        is_alone = self.load_config.load_group is None or get_exec().moe.is_ep_joiner
        if is_alone or self._is_elastic_update():  # Only the ranks that lack an expert come.
            return None
        return get_parallel().tp_group.cpu_group

    def _follow_path(self, model_config: Any) -> None:
        """Noted with the model's name, since an update changes just that."""
        self._model_config = model_config
        is_served = not model_config.is_draft_model or get_model().model_path in (
            model_config.model_path,
            getattr(model_config, "model_weights", None),
        )
        place = (is_served and self._reader.path) or getattr(model_config, "model_weights", None)
        model_config.tpload_places = {model_config.model_path: place} if place else {}
        model_config.tpload_is_served = is_served

    def _place_of(self, source: Any) -> str:
        places = getattr(self._model_config, "tpload_places", {})
        return str(places.get(source.model_or_path, source.model_or_path))

    def _get_weights_iterator(self, source: Any, **others: Any) -> Weights:
        place = copy.copy(source)
        place.model_or_path = self._place_of(source)
        config, draft_index = self._model_config, self.load_config.draft_model_idx
        has_own_names = bool(source.prefix) or draft_index is not None

        def read_as_usual() -> Weights:
            plain = copy.copy(self.load_config)
            plain.draft_model_idx, place.prefix = None, ""
            weights: Weights = usual.DefaultModelLoader(plain)._get_weights_iterator(place)
            return weights

        weights = self._reader.weights(
            self._find(source),
            are_the_models=not source.prefix
            and source.model_or_path == getattr(config, "model_path", None)
            and getattr(config, "tpload_is_served", True),
            is_unused=None if has_own_names else source.is_unused_weight,
            read_as_usual=read_as_usual,
        )
        if draft_index is not None:
            weights = self._filter_mtp_weights(weights, source.prefix, draft_index)
        elif source.prefix:
            weights = ((source.prefix + name, each) for name, each in weights)
        return weights

    def _find(self, source: Any) -> Files:
        name, patterns = self._place_of(source), source.allow_patterns_overrides
        revision = source.revision if name == source.model_or_path else None
        index_name = source.safetensors_index_file
        was_asked = False

        def ask_sglang() -> tuple[str, list[str], str | None]:
            nonlocal was_asked
            was_asked = True
            folder, found, are_safetensors = self._prepare_weights(
                name, revision, source.fall_back_to_pt, patterns, index_name
            )
            if are_safetensors and source.model_config is not None:
                hf_config = source.model_config.hf_config
                found = maybe_add_mtp_safetensors(found, folder, index_name, hf_config)
            return folder, found, index_name

        files = find_files(name, None, patterns, ask_sglang)
        if not was_asked and get_model().model_checksum is not None:
            raise RequestError(
                "--model-checksum only checks the files that SGLang reads itself; leave it out"
            )
        return files

    def _circumstances(self) -> object:
        parallel, experts = get_parallel(), get_global_expert_location_metadata()
        return (
            sglang.__version__,
            self._model_config.hf_config.to_json_string(),
            (self._model_config.quantization, self.load_config.draft_model_idx),
            [getattr(parallel, f"{axis}_{each}") for axis in MESH for each in ("rank", "size")],
            experts and experts.physical_to_logical_map_cpu.tolist(),
            environment("SGLANG_"),
        )


def in_place_of(usual_loader: Any, settings: dict[str, Any], model_config: Any) -> Any:
    """Ours, unless SGLang has chosen a loader that does more than read a checkpoint."""
    kind = type(usual_loader)
    reads_only = kind is usual.DefaultModelLoader or (
        kind is usual.ModelOptModelLoader and model_config._is_already_quantized()
    )
    if not reads_only or getattr(model_config, "modelopt_quant", None):
        raise RequestError(
            f"these settings need SGLang's {kind.__name__}, which reads the files itself; "
            "use --load-format auto"
        )
    return TploadModelLoader(usual_loader.load_config, settings or _of_server(), model_config)


def _of_server() -> dict[str, Any]:
    """An update names only a format, so it gets the settings that the server started with."""
    if get_model().load_format != FORMAT:
        return {}
    given = get_model().model_loader_extra_config or {}
    settings = json.loads(given) if isinstance(given, str) else given
    return {key: each for key, each in settings.items() if key not in SGLANG_KEYS}


def stay_on_this_thread(should_async_load: Callable[[Any], bool], weight: Any) -> bool:
    """DeepSeek's loader and others copy in a pool of threads, where nothing can be recorded."""
    return not is_recording() and should_async_load(weight)
