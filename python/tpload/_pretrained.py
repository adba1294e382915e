"""`from_pretrained`: transformers builds and finishes the model, and the pipeline fills it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from tpload import _native
from tpload._errors import RequestError
from tpload._keywords import FOR_THE_HUB, Keywords, start_ranks
from tpload._model_source import Blueprint, as_described, find_blueprint, locate, side_files
from tpload._options import to_settings
from tpload._pretrained_fill import PretrainedFill
from tpload._slots import dtype_named


class PretrainedLoad:
    def __init__(
        self, checkpoint: Any, model_class: Any, strict: bool | None, given: Mapping[str, Any]
    ) -> None:
        """Downloads come before the job, whose timeout they would run into."""
        self._named, self._strict = model_class, strict
        self._failure: Exception | None = None
        start_ranks(given)
        try:
            self._keywords = Keywords(given)
            self._source = locate(os.fsdecode(checkpoint), self._keywords)
        except Exception as error:  # The other ranks hear of it in the job.
            self._failure = error

    def run(self, job: _native.Job) -> tuple[Any, dict[str, Any]]:
        """What transformers would return, and the report."""
        if self._failure is not None:
            raise self._failure
        described = self._describe(job)
        self._source = as_described(self._source, described, self._keywords)
        with side_files(self._source, described) as (place, hub):
            blueprint = find_blueprint(self._named, place, hub, self._keywords)
            fill = self._prepare_fill(job, blueprint, described)
            loader = _loader_class(
                blueprint.model_class,
                self._source.name,
                dtype_named(described["dtype"] or "float32"),
                fill.load,
                lambda model: self._read_generation_config(model, place, hub, described),
            )
            keywords = hub | self._keywords.model | blueprint.arguments
            result = loader.from_pretrained(place, config=blueprint.config, **keywords)
        fill.report["warnings"] += described["warnings"]
        _model_in(result).tpload_report = fill.report
        return result, fill.report

    def _describe(self, job: _native.Job) -> dict[str, Any]:
        path, settings = os.fsencode(self._source.weights), to_settings(self._keywords.options)
        described: dict[str, Any] = json.loads(job.describe_model(path, settings))
        if not described["config"] and self._keywords.config is None:
            raise RequestError(
                f"{described['folder']} has no config.json to build a model from; add it, or pass "
                "config"
            )
        return described

    def _prepare_fill(
        self, job: _native.Job, blueprint: Blueprint, described: dict[str, Any]
    ) -> PretrainedFill:
        keywords = self._keywords
        options = dict(keywords.options)
        if (root := keywords.model.get("offload_folder")) is not None:
            options["offload_dir"] = root
            if described["ranks"] > 1:
                keywords.model["offload_folder"] = str(Path(root, f"rank-{described['rank']}"))
        # Another head than the checkpoint's own is expected to be new.
        saved_as = blueprint.config.architectures or ()
        is_as_saved = self._named is None or blueprint.model_class.__name__ in saved_as
        strict = is_as_saved if self._strict is None else bool(self._strict)
        return PretrainedFill(job, self._source.weights, options, strict)

    def _read_generation_config(
        self, model: Any, place: str, hub: dict[str, Any], described: dict[str, Any]
    ) -> None:
        given = self._keywords.model
        has_files = described["config"] or described["generation_config"]
        if "generation_config" in given or not has_files:
            return
        if model.can_generate() and hasattr(model, "adjust_generation_fn"):
            is_auto = hasattr(self._named, "_model_mapping")
            defaults = dict.fromkeys(FOR_THE_HUB) | {"subfolder": ""}
            model.adjust_generation_fn(
                None,
                is_auto,
                None,
                place,
                trust_remote_code=given.get("trust_remote_code"),
                **defaults | hub | ({} if is_auto else self._keywords.others),
            )


def _model_in(result: Any) -> Any:
    """Under `output_loading_info`, it is one of a pair."""
    return result[0] if isinstance(result, tuple) else result


def _loader_class(
    model_class: Any,
    name: str,
    stored_dtype: torch.dtype,
    load_weights: Callable[..., Any],
    finish: Callable[[Any], None],
) -> Any:
    """A subclass whose `from_pretrained` opens no weights itself, and makes a `model_class`.

    So nothing of transformers is patched, and the result has no trace of the subclass.
    """

    class WithoutFiles(PreTrainedModel):
        """It comes after the model's own class, which may read other files in the folder."""

        @classmethod
        def from_pretrained(cls, _place: Any, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
            # If the config names no dtype, transformers takes that of these.
            sample = {"": torch.empty(0, dtype=stored_dtype)}
            result = super().from_pretrained(None, *arguments, state_dict=sample, **keywords)
            finish(_model_in(result))
            return result

    def build(_: type, config: Any, *arguments: Any, **keywords: Any) -> Any:
        config.name_or_path = name
        return model_class(config, *arguments, **keywords)

    members = {
        "__module__": model_class.__module__,
        "__new__": build,
        "config_class": model_class.config_class,
        "_load_pretrained_model": staticmethod(load_weights),
    }
    return type(model_class)(model_class.__name__, (model_class, WithoutFiles), members)
