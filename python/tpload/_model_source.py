"""Finds the files, the config and the class of the model that `from_pretrained` is to build."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import transformers
from transformers import dynamic_module_utils, modeling_utils
from transformers.models.auto import auto_factory
from transformers.utils.hub import cached_file

from tpload._addresses import inside, is_address
from tpload._errors import RequestError
from tpload._keywords import Keywords

HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
ADAPTER_CONFIG = "adapter_config.json"
NOT_FOR_ADDRESSES = {
    "token": "set HF_TOKEN, or log in",
    "proxies": "set https_proxy",
    "local_files_only": "set HF_HUB_OFFLINE, or pass the model's bare name",
    "cache_dir": "nothing is written to disk; drop it",
    "variant": "name the weights' file or index in the address",
    "use_safetensors": "name the weights' file or index in the address",
    "code_revision": "the code comes with the weights; drop it",
}
USUAL = {"local_files_only": False, "use_safetensors": True}
"""Values that ask for what happens anyway."""
USUAL_HEADS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM")


class Source(NamedTuple):
    name: str
    """As transformers is to know the model."""
    weights: str
    hub: dict[str, Any] | None
    """For a model on the Hub, how to ask for its other files."""


def locate(checkpoint: str, keywords: Keywords) -> Source:
    """Downloads a model on the Hub to the cache, as transformers does."""
    subfolder = keywords.files.get("subfolder", "")
    names_adapters = keywords.names_adapters()
    if is_address(checkpoint):
        return _at_address(checkpoint, keywords)
    hub_id = None if os.path.lexists(checkpoint) else HUB_ID.fullmatch(checkpoint)
    if hub_id is None:
        path = str(Path(checkpoint, subfolder)) if subfolder else checkpoint
        _require_no_adapter(path, Path(path, ADAPTER_CONFIG).exists() and not names_adapters)
        is_chosen = "variant" in keywords.files or "use_safetensors" in keywords.files
        return Source(checkpoint, _weights_file(path, keywords, {}) if is_chosen else path, None)
    name, revision = hub_id.groups()
    hub = keywords.hub | {"subfolder": subfolder}
    if revision and hub.setdefault("revision", revision) != revision:
        raise RequestError(f"{checkpoint} names another revision than revision does; drop one")
    optional = {"_raise_exceptions_for_missing_entries": False}
    optional["_raise_exceptions_for_connection_errors"] = False
    if not names_adapters:
        _require_no_adapter(name, cached_file(name, ADAPTER_CONFIG, **hub, **optional) is not None)
    cached_file(name, "config.json", **hub, **optional)
    return Source(name, _weights_file(name, keywords, hub), hub)


def _at_address(address: str, keywords: Keywords) -> Source:
    """tpload's stores fetch it all, so transformers' settings for downloads do not reach them."""
    given = keywords.hub | keywords.files
    subfolder, revision = given.pop("subfolder", ""), given.pop("revision", None)
    for name, remedy in NOT_FOR_ADDRESSES.items():
        if given.get(name, USUAL.get(name)) != USUAL.get(name):
            raise RequestError(f"from_pretrained cannot honour {name} for an address: {remedy}")
    if revision:
        on_hub = re.fullmatch(r"(hf://[^/@]+(?:/[^/@]+)?)(/[^@]*)?", address)
        if on_hub is None:
            raise RequestError("revision is for an hf:// address that names none; drop it")
        address = f"{on_hub[1]}@{quote(revision, safe='')}{on_hub[2] or ''}"
    if subfolder:
        address = inside(address, f"{subfolder}/")
    return Source(address, address, None)


def as_described(source: Source, described: dict[str, Any], keywords: Keywords) -> Source:
    """An address then names one commit, and has lost any secret."""
    if not is_address(source.weights):
        return source
    path = described["path"]
    _require_no_adapter(path, described["has_adapter"] and not keywords.names_adapters())
    return Source(path, path, None)


def _require_no_adapter(name: str, has_adapter: bool) -> None:
    if has_adapter:
        raise RequestError(
            f"{name} holds an adapter, which from_pretrained would not apply; load the base "
            "model, and name the adapter's folder with adapters="
        )


def _weights_file(name: str, keywords: Keywords, hub: Any) -> str:
    """The one file that transformers would choose, or the index of several."""
    variant = keywords.files.get("variant")
    files, index = modeling_utils._get_resolved_checkpoint_files(
        name,
        variant=variant,
        gguf_file=None,
        use_safetensors=keywords.files.get("use_safetensors"),
        user_agent=None,
        is_remote_code=True,  # Or it would ask the Hub to convert the repository.
        download_kwargs=hub,
        tqdm_class=keywords.files.get("tqdm_class"),
    )
    assert files
    if index is None:
        return files[0]
    stem = "model.safetensors" if files[0].endswith(".safetensors") else "pytorch_model.bin"
    return str(Path(files[0]).with_name(modeling_utils._add_variant(f"{stem}.index.json", variant)))


@contextlib.contextmanager
def side_files(source: Source, described: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where transformers finds the configs and any code, and the keywords to ask with."""
    if source.hub is not None:
        yield source.name, source.hub
        return
    folder = source.weights if Path(source.weights).is_dir() else str(Path(source.weights).parent)
    config = Path(folder, "config.json")
    if config.is_file() and config.read_bytes() == described["config"].encode():
        yield folder, {}
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config", "generation_config"):
            if described[name]:
                Path(scratch, f"{name}.json").write_text(described[name], encoding="utf-8")
        for name, code in described["code"].items():
            Path(scratch, name).write_text(code, encoding="utf-8")
        yield scratch, {}


class Blueprint(NamedTuple):
    model_class: Any
    config: Any
    arguments: dict[str, Any]
    """For the class, beside the config."""


def find_blueprint(named: Any, place: str, hub: dict[str, Any], keywords: Keywords) -> Blueprint:
    """`named` is the caller's class, Auto class, or None."""
    is_concrete = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    if not (is_concrete or named is None or hasattr(named, "_model_mapping")):
        raise TypeError(f"model_class must be a transformers model or Auto class, not {named!r}")
    code = {
        "trust_remote_code": bool(keywords.model.get("trust_remote_code")),
        "code_revision": keywords.files.get("code_revision"),
    }
    if isinstance(keywords.config, transformers.PreTrainedConfig):
        config, left = copy.deepcopy(keywords.config), dict(keywords.others)
    else:
        reader = named.config_class if is_concrete else transformers.AutoConfig
        config, left = reader.from_pretrained(
            keywords.config or place,
            return_unused_kwargs=True,
            **hub | ({} if is_concrete else code) | keywords.others,
        )
    if not is_concrete:
        named = choose_class(named, config, place, hub | code)
        config = _part_for(named, config)
    arguments = {name: keywords.others[name] for name in left if name in keywords.others}
    for name in arguments.keys() - inspect.signature(named.__init__).parameters.keys():
        raise TypeError(
            f"from_pretrained cannot honour {name}: it is no option, no setting that overrides the "
            f"config, and no argument of {named.__name__}"
        )
    return Blueprint(named, config, arguments)


def choose_class(auto: Any, config: Any, place: str, asking: dict[str, Any]) -> Any:
    architecture = next(iter(config.architectures or ()), None)
    remote = getattr(config, "auto_map", {}) if asking["trust_remote_code"] else {}
    if auto is None and architecture is not None:
        heads = [name for name, path in remote.items() if str(path).endswith(f".{architecture}")]
        if not heads:
            return _class_named(architecture, config)
        auto = getattr(transformers, heads[0])
    for each in [auto] if auto else [getattr(transformers, n) for n in (*USUAL_HEADS, "AutoModel")]:
        if each.__name__ in remote:
            found: Any = dynamic_module_utils.get_class_from_dynamic_module(
                remote[each.__name__], place, **asking
            )
            found.register_for_auto_class(auto_class=each)
            return auto_factory.add_generation_mixin_to_remote_model(found)
        if type(config) in each._model_mapping:
            return auto_factory._get_model_class(config, each._model_mapping)
    raise RequestError(
        f"{auto.__name__ if auto else 'transformers'} has no model for a {type(config).__name__}; "
        "pass another model_class"
    )


def _class_named(architecture: str, config: Any) -> Any:
    found = getattr(transformers, architecture, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise RequestError(
            f"the config names the class {architecture!r}, which transformers lacks; "
            "pass model_class"
            + (", or trust_remote_code=True" if hasattr(config, "auto_map") else "")
        )
    return found


def _part_for(model_class: Any, config: Any) -> Any:
    """The class may be the text model of one that also sees or hears."""
    if model_class.config_class is not config.sub_configs.get("text_config", object):
        return config
    part = config.get_text_config()
    if getattr(config, "quantization_config", None) is not None:
        part.quantization_config = config.quantization_config
    return part
