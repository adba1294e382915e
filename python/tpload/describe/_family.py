"""The classes of the model to describe, and the config to start from."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from tpload import _model_source
from tpload._errors import RequestError
from tpload.describe._document import nested
from tpload.describe._tracing import SECTION, untraced


@dataclasses.dataclass
class Family:
    config_class: Any
    model_class: Any
    start: dict[str, Any]
    """As in a config.json, under dotted keys."""
    sections: dict[str, Any]
    """Config classes by the prefix of their keys."""

    @property
    def defaults(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, kind in self.sections.items()
            for name, value in _defaults_of(kind).items()
            if prefix + name + "." not in self.sections
        }

    def config(self, given: dict[str, Any]) -> Any:
        config = self.config_class(**nested(copy.deepcopy(given)))
        for prefix, section in sections_of(config).items():
            vars(section)[SECTION] = prefix
        return config

    def as_saved(self, given: dict[str, Any]) -> dict[str, Any]:
        saved = flat(json.loads(self.config(given).to_json_string()), self.sections)
        known = self.defaults | self.start
        return {name: value for name, value in saved.items() if name in known}


def find_family(model_or_type: str, trust_remote_code: bool) -> Family:
    code = {"trust_remote_code": trust_remote_code, "code_revision": None}
    if model_or_type in transformers.CONFIG_MAPPING and not Path(model_or_type).exists():
        config, given = transformers.CONFIG_MAPPING[model_or_type](), {}
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(model_or_type, **code)
            given = PreTrainedConfig.get_config_dict(model_or_type)[0]
        except (OSError, ValueError) as error:
            raise RequestError(
                f"{model_or_type} is no model_type of this transformers, and no model whose config "
                f"it can read ({str(error).splitlines()[0]}); correct the name, or for a model "
                "with code of its own pass --trust-remote-code"
            ) from error
    # Given no class's name, the usual head of a model that also sees would be its text part alone.
    seeing = transformers.AutoModelForImageTextToText
    auto = seeing if not config.architectures and type(config) in seeing._model_mapping else None
    model_class = _model_source.choose_class(auto, config, model_or_type, code)
    sections = sections_of(config)
    start = {
        f"{prefix}model_type": each.model_type
        for prefix, each in sections.items()
        if prefix and each.model_type
    }
    start |= _explicit_in_sections(config) if not given else flat(given, sections)
    for name in ("quantization_config", "auto_map", "_commit_hash", "model_type"):
        start.pop(name, None)
    return Family(type(config), model_class, start, {p: type(s) for p, s in sections.items()})


def _explicit_in_sections(config: Any) -> dict[str, Any]:
    """A nested config's defaults may be its holder's choice, and not its own class's."""
    explicit: dict[str, Any] = {}
    for prefix, section in sections_of(config).items():
        with contextlib.suppress(Exception):
            usual = vars(type(section)())
            explicit |= {
                prefix + name: value
                for name, value in vars(section).items()
                if prefix and isinstance(value, int | float) and value != usual.get(name)
            }
    return {name: value for name, value in explicit.items() if "._" not in name}


def sections_of(config: Any, prefix: str = "") -> dict[str, Any]:
    sections = {prefix: config}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            sections |= sections_of(value, f"{prefix}{name}.")
    return sections


def flat(given: dict[str, Any], sections: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, dict) and f"{prefix}{name}." in sections:
            found |= flat(value, sections, f"{prefix}{name}.")
        else:
            found[prefix + name] = value
    return found


def with_members(settings: dict[str, Any]) -> dict[str, Any]:
    """Also the members of plain dicts, as an architecture file can name them."""
    found = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            found |= with_members({f"{name}.{member}": each for member, each in value.items()})
    return found


def settings_of(config: Any) -> dict[str, Any]:
    return with_members(
        {
            prefix + name: untraced(value)
            for prefix, section in sections_of(config).items()
            for name, value in vars(section).items()
            if not name.startswith("_") and not isinstance(value, PreTrainedConfig)
        }
    )


def _defaults_of(config_class: Any) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(config_class):
        makes = field.default_factory
        found[field.name] = field.default if makes is dataclasses.MISSING else makes()
    # Code from outside transformers declares them in a signature.
    for name, parameter in inspect.signature(config_class.__init__).parameters.items():
        if parameter.default is not inspect.Parameter.empty:
            found.setdefault(name, parameter.default)
    kinds = (int, float, str, list, tuple, dict, type(None))
    return {name: untraced(value) for name, value in found.items() if isinstance(value, kinds)}
