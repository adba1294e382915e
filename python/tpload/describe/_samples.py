"""Varies a config, so that each setting that shapes the model is seen at work."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig, configuration_utils

from tpload._errors import RequestError
from tpload.describe._family import Family, settings_of, with_members
from tpload.describe._observation import Observation, observe
from tpload.describe._splits import wildcarded
from tpload.describe._terms import Term, key
from tpload.describe._tracing import Trace, traced, tracing

LAYERS = re.compile(
    r"(.*\.)?((num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|depth|(en|de)coder_layers)"
)
EXPERTS = re.compile(r".*((?<!shared_)experts?(_num)?|_parts)")
FEW = 4
"""Layers, or experts: unlike their sizes, their number takes time."""

RESIZINGS = 5

SETTINGS_OF_RELATIVES = {"attention_bias": True, "mlp_bias": True, "head_dim": 24}
"""An inherited rule must not heed these if the model does not."""

Change = dict[str, Any]


@dataclass
class Sample:
    given: dict[str, Any]
    """As in a config.json, under dotted keys."""
    settings: dict[str, Any]
    """What the config's class makes of that."""
    model: Observation | None


class Sampler:
    def __init__(self, family: Family) -> None:
        self.family = family
        self._legacy = _legacy_keys(family)
        self.defaults = self._legacy | family.defaults
        self.model_trace, self.config_trace = Trace(), Trace()
        self.samples: list[Sample] = []
        self._random = random.Random(0)
        self._words = _words_of_config_code(family)
        self._resizings: dict[str, list[Change]] = {}
        self._switches: dict[str, list[Change]] = {}
        self._tried: set[str] = set()
        self._depth_keys = [name for name in self.defaults if LAYERS.fullmatch(name)]
        self._ratios: list[tuple[str, str]] = []
        self._start = self._first()

    def explore(self) -> None:
        """Each change alone, on the first config that shows it to matter."""
        known: set[str] = set()
        novel = []
        for sample in self.samples:  # It grows.
            assert sample.model
            if not known >= (names := set(map(wildcarded, sample.model.tensors))):
                known |= names
                novel.append(sample.given)
            for change in self._new_changes(sample):
                self._try_change(sample, change)
        # Sizes that are equal by default can be told apart only where the tensor exists.
        for given in novel * RESIZINGS:
            self._add_with(given, self._some(self._resizings, 0.7))
        self.add(self._start | {n: v for n, v in SETTINGS_OF_RELATIVES.items() if self._is_new(n)})
        self.add(self._at_own_depth(self._start))

    def _try_change(self, sample: Sample, change: Change) -> None:
        [(name, value)] = change.items()
        earlier = (self.defaults | sample.settings).get(name)
        is_resizing = type(value) is int and value and (earlier is None or type(earlier) is int)
        changes = self._resizings if is_resizing else self._switches
        if (is_resizing and name in changes) or self.add(self._changed(sample.given, change)):
            changes.setdefault(name, []).append(change)

    def mix(self, count: int, with_model: bool = True) -> None:
        """Several changes at once."""
        for turn in range(count):
            given = self._start if with_model else self._at_random_depth(self._start)
            chosen = self._some(self._resizings, 0.6) + self._some(self._switches, 0.25)
            self._add_with(given, chosen, with_model)
            if turn % 5 == 0:
                self.add(self.family.as_saved(self.samples[-1].given), with_model)

    def _some(self, changes: dict[str, list[Change]], share: float) -> list[Change]:
        return [self._random.choice(c) for c in changes.values() if self._random.random() < share]

    def _add_with(
        self, given: dict[str, Any], chosen: list[Change], with_model: bool = True
    ) -> None:
        """With as many of the changes as go together."""
        self._random.shuffle(chosen)
        while chosen and not self.add(functools.reduce(self._changed, chosen, given), with_model):
            self._random.shuffle(chosen)
            chosen = chosen[: len(chosen) * 2 // 3]

    def add(self, given: dict[str, Any], with_model: bool = True) -> bool:
        """False for a config that the model refuses, or that no real one resembles."""
        try:
            sample = self._sample(given, with_model)
        except Exception:
            return False
        if sample.model and _empty_tensors(sample.model) > self._empty_at_first:
            return False
        self.samples.append(sample)
        return True

    def _sample(self, given: dict[str, Any], with_model: bool) -> Sample:
        config = self.family.config(given)
        settings = settings_of(config)
        if any(settings[a] % settings[b] for a, b in self._ratios):
            raise ValueError("heads do not divide")
        numbers = {n: v for n, v in self.defaults.items() if type(v) in (int, float)} | given
        with contextlib.suppress(Exception), tracing(self.config_trace, of_attributes=False):
            self.family.config({name: traced(v, key(name)) for name, v in numbers.items()})
        model = observe(self.family.model_class, config, self.model_trace) if with_model else None
        return Sample(given, settings, model)

    def _first(self) -> dict[str, Any]:
        start = dict(self.family.start)
        for name, value in (self.defaults | start).items():
            if type(value) is int and (LAYERS.fullmatch(name) or EXPERTS.fullmatch(name)):
                with contextlib.suppress(Exception):
                    smaller = self._changed(start, {name: min(value, FEW)})
                    self.family.config(smaller)
                    start = smaller
        failures = []
        for given in self._starts(start):
            try:
                first = self._sample(given, with_model=True)
                break
            except Exception as error:
                failures.append(error)
        else:
            raise RequestError(
                f"{self.family.model_class.__name__} cannot be built and saved with this config "
                f"({failures[0]!r}); name a saved model of this type, or write its file by hand"
            ) from failures[0]
        assert first.model
        self.samples.append(first)
        self._empty_at_first = _empty_tensors(first.model)
        self._ratios = list(_ratios_of_heads(first.settings))
        return first.given

    def _starts(self, small: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A few classes need all their layers, or have no usable default for some size."""
        yield small
        with contextlib.suppress(Exception):
            for _ in range(FEW):
                settings = settings_of(self.family.config(small))
                unset = [name for name in self.model_trace.read if settings.get(name, 0) is None]
                small = small | {unset[-1]: _guesses(unset[-1])[0]}
                yield small
        yield self._at_own_depth(self.family.start)

    def _is_new(self, name: str) -> bool:
        return name not in self.samples[0].settings and name not in self._start

    def _new_changes(self, sample: Sample) -> Iterator[Change]:
        strays = self._legacy | self.model_trace.stray
        read = [*self.model_trace.read, *self._words, *strays]
        read += [name for name in self.defaults if name.endswith("tie_word_embeddings")]
        for name in dict.fromkeys(read):
            value = sample.settings.get(name, strays.get(name))
            for label, other in enumerate(self._other_values(name, value, sample)):
                attempt = f"{name}={label if isinstance(other, list) else other!r}"
                if attempt not in self._tried and self._is_worth_trying(name, other):
                    self._tried.add(attempt)
                    yield {name: other}
            self._tried.add(name)
        for prefix, kind in self.family.sections.items():
            for alias, name in kind.attribute_map.items():
                value = sample.settings.get(prefix + name)
                if (
                    prefix + alias not in self._tried
                    and prefix + name in read
                    and type(value) is int
                ):
                    self._tried.add(prefix + alias)
                    yield {prefix + alias: 2 * value}

    def _is_worth_trying(self, name: str, value: object) -> bool:
        """Numbers are varied once; a text, or 0, whenever the code shows a new one."""
        return name not in self._tried or isinstance(value, str | list) or value == 0

    def _other_values(self, name: str, value: Any, sample: Sample) -> Iterator[Any]:
        if re.search(r"token_(id|index)|^id2label|dtype", name):
            return
        is_unset = (self.defaults | self._start).get(name) is None
        if not is_unset:
            yield None
        tests = [
            each
            for each in (*self.model_trace.tests, *self.config_trace.tests)
            if name in each.key_names
        ]
        if isinstance(value, bool):
            yield from (not value, value) if self.defaults.get(name) is None else (not value,)
        elif isinstance(value, int):
            yield from _other_numbers(name, value)
            is_tested = any(key(name) in each.terms for each in tests)
            may_be_zero = not (LAYERS.fullmatch(name) or name.endswith("head_dim"))
            yield from [0] * (value != 0 and is_tested and may_be_zero)
        elif isinstance(value, float):
            is_a_size = any(name in each.key_names for each in self.model_trace.numbers)
            yield from [value / 2 or 0.5] * (is_a_size or name in self._words)
        elif isinstance(value, str):
            yield from (each for each in _texts_in(tests) if each != value)
        elif isinstance(value, list):
            yield from self._other_lists(name, value, tests, sample)
        elif value is None and is_unset:
            yield from _guesses(name)
            yield from _texts_in(tests)
            # Python would take True for a size of 1.
            yield from [[0, 2]] if name.endswith(("dim", "size")) else ([0, 2], True)

    def _other_lists(
        self, name: str, value: list[Any], tests: list[Term], sample: Sample
    ) -> Iterator[list[Any]]:
        depths = [sample.settings.get(each) for each in self._depth_keys]
        if not all(isinstance(each, int | str) for each in value):
            return
        holds_texts = any(isinstance(each, str) for each in value)
        if len(value) not in depths or (not holds_texts and any(t.sign == "has" for t in tests)):
            yield from () if holds_texts else ([0, 2], [1], [2 * each for each in value])
            return
        kinds = list(dict.fromkeys([*value, *_texts_in(tests)]))
        if isinstance(kinds[0], str):
            renamed = getattr(configuration_utils, "_LEGACY_LAYER_TYPE_REMAP", {})
            kinds += [old for old, new in renamed.items() if new in kinds]
        else:
            kinds = [kinds[0], 2 * kinds[0] or 1]
        for place, kind in enumerate(kinds):
            changed = list(value)
            changed[place % len(value)] = changed[(place + 1) % len(value)] = kind
            yield changed

    def _changed(self, given: dict[str, Any], change: Change) -> dict[str, Any]:
        """Lists by layer keep up with the number of layers."""
        changed = given | change
        for depth_key in self._depth_keys:
            prefix = depth_key.rpartition(".")[0]
            old, new = ((self.defaults | each)[depth_key] for each in (given, changed))
            for name, items in (self.defaults | changed).items():
                is_by_layer = isinstance(items, list) and len(items) in (old, FEW) and items
                if is_by_layer and name.rpartition(".")[0] == prefix and isinstance(new, int):
                    changed[name] = list(itertools.islice(itertools.cycle(items), new))
        return changed

    def _at_own_depth(self, given: dict[str, Any]) -> dict[str, Any]:
        own = self.defaults | self.family.start
        return self._changed(given, {name: own[name] for name in self._depth_keys})

    def _at_random_depth(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._changed(given, {n: self._random.randint(2, 24) for n in self._depth_keys})

    def as_read(self, sample: Sample) -> dict[str, Any]:
        """What an architecture file with the class's defaults finds in the config.json."""
        return with_members(self.defaults | sample.given)


def _other_numbers(name: str, value: int) -> list[int]:
    if LAYERS.fullmatch(name):
        return [value + 1, value - 1]
    if EXPERTS.fullmatch(name) and value:
        return [value + 2] if value <= FEW else [value // 2]
    if "head" in name and not name.endswith("dim"):
        return [each for each in (2 * value, value // 2, 1) if each not in (0, value)]
    return [each for each in (1, 2, 3) if each != value] if value < 16 else [3 * value, 5 * value]


def _guesses(name: str) -> list[int]:
    is_count = EXPERTS.fullmatch(name) or re.search(r"heads|layer|(^|\.)(n|num)_", name)
    return [2] if is_count else [192, 2]


def _texts_in(tests: list[Term]) -> list[str]:
    constants = (each.parts[0] for test in tests for each in test.walk() if each.sign == "constant")
    return list(dict.fromkeys(each for each in constants if isinstance(each, str)))


def _empty_tensors(model: Observation) -> int:
    return len({re.sub(r"\d+", "", name) for name, shape in model.in_memory.items() if 0 in shape})


def _ratios_of_heads(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Pairs of sizes of which the second divides the first in any real model."""
    sizes = {name: value for name, value in settings.items() if type(value) is int and value > 0}
    for (a, whole), (b, part) in itertools.permutations(sizes.items(), 2):
        is_grouped = re.sub(r"key_value|kv", "attention", b) == a
        is_width = re.fullmatch(r"(.*\.)?(hidden_size|n_embd|d_model)", a) and re.fullmatch(
            re.escape(a[: a.rfind(".") + 1]) + r"(num_attention_heads|n_heads?|num_heads)", b
        )
        if (is_grouped or is_width) and whole % part == 0:
            yield a, b


def _config_code(config_class: Any) -> str:
    """What the class does beyond keeping what it is given."""
    own = [each for each in config_class.__mro__ if not issubclass(PreTrainedConfig, each)]
    code = ""
    for kind, method in itertools.product(own, ("__post_init__", "__init__")):
        with contextlib.suppress(KeyError, OSError, TypeError):
            code += inspect.getsource(vars(kind)[method])
    return code


def _words_of_config_code(family: Family) -> list[str]:
    words = [
        prefix + word
        for prefix, kind in family.sections.items()
        for word in re.findall(r"\w+", _config_code(kind))
    ]
    defaults = family.defaults
    return list(dict.fromkeys(word for word in words if word in defaults))


def _legacy_keys(family: Family) -> dict[str, Any]:
    """Keys of older configs that the class still reads, with a value of their kind."""
    pattern = r"kwargs\.(?:get|pop)\(\s*\"(\w+)\"(?:,\s*(\d+|True|False)\b)?"
    return {
        prefix + name: int(value) if value.isdigit() else value == "True" if value else None
        for prefix, kind in family.sections.items()
        for name, value in re.findall(pattern, _config_code(kind))
    }
