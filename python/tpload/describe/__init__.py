"""Writes an architecture file from what a transformers model declares and builds.

The model's own code runs, without values, on many variations of a config. The expressions that it
computes on the way are then matched to the shapes that came out.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from tpload._errors import Error
from tpload.describe import _declarations
from tpload.describe._document import Document, as_text, nested
from tpload.describe._family import find_family
from tpload.describe._inheritance import IN_MEMORY, shortest, unrolled
from tpload.describe._rules import Rules, find_rules
from tpload.describe._samples import Sample, Sampler

__all__ = ["Description", "describe"]

ROUNDS = 4
MIXED_MODELS = 20
MIXED_CONFIGS = 60


class Description(NamedTuple):
    text: str
    warnings: list[str]


def describe(model_or_type: str, trust_remote_code: bool = False) -> Description:
    """`model_or_type` is a `model_type` of transformers, a model's folder, or a name on the Hub."""
    family = find_family(model_or_type, trust_remote_code)
    sampler = Sampler(family)
    sampler.explore()
    sampler.mix(MIXED_MODELS)
    sampler.mix(MIXED_CONFIGS, with_model=False)
    first = sampler.samples[0].model
    assert first
    # Rules count only once they have also foretold configs that they were not drawn from.
    for _ in range(ROUNDS):
        rules = find_rules(sampler)
        document = _declarations.whole_document(rules, first, sampler.defaults)
        sampler.mix(MIXED_MODELS // 2)
        built = [each for each in sampler.samples if each.model]
        error = next(filter(None, (_first_error(document, rules, each) for each in built)), None)
        if error is None:
            break
    else:
        raise Error(
            f"no rules were found that foretell {family.model_class.__name__} ({error}); "
            "write its file by hand (see docs/adding-a-model.md)"
        )
    document = _with_layout(document, rules, built)
    configs = [_config_text(each.given, each, rules) for each in built]
    for left_out in built[0].given.keys() & rules.sizes.keys_read:
        given = {name: value for name, value in built[0].given.items() if name != left_out}
        if _works(document, config := _config_text(given, built[0], rules)):
            configs.append(config)
    document = {("model_types",): [family.config_class.model_type]} | document
    return Description(
        as_text(shortest(document, configs, first.computed)), _warnings(rules, first.declares_plan)
    )


def _config_text(given: dict[str, Any], sample: Sample, rules: Rules) -> str:
    needed = {name: sample.settings.get(name) for name in rules.sizes.must_be_given}
    return json.dumps(nested(given | needed))


def _works(document: Document, config: str) -> bool:
    try:
        return bool(unrolled(document, config))
    except Error:
        return False


def _first_error(document: Document, rules: Rules, sample: Sample) -> str | None:
    assert sample.model
    try:
        foretold = json.loads(unrolled(document, _config_text(sample.given, sample, rules)))["hf"]
    except Error as error:
        return f"{str(error).rpartition(';')[0] or error}, with {sample.given}"
    paths = [re.sub(r"\\\{\w+\\\}", r"\\d+", re.escape(path)) for path in rules.unexplained]
    is_unexplained = re.compile(f"({'|'.join(paths)})(\\.|$)").match
    seen = {
        name: [list(each.shape), each.tied_to]
        for name, each in sample.model.tensors.items()
        if not is_unexplained(name)
    }
    for name in sorted(seen.keys() | foretold.keys()):
        if seen.get(name, []) != foretold.get(name, [])[:2]:
            return f"{name}, with {sample.given}"
    return None


def _with_layout(document: Document, rules: Rules, built: list[Sample]) -> Document:
    def is_right(extended: Document, sample: Sample) -> bool:
        assert sample.model
        config = _config_text(sample.given, sample, rules)
        if not _works(extended, config):
            return False
        foretold = json.loads(unrolled(extended, config))[IN_MEMORY]
        shapes = {name: shape for name, shape in sample.model.in_memory.items() if 0 not in shape}
        return {name: tuple(each[0]) for name, each in foretold.items()} == shapes

    for layout in _declarations.layouts_in_memory(rules):
        extended = document | {("layouts", IN_MEMORY, n): entry for n, entry in layout.items()}
        if all(is_right(extended, sample) for sample in built):
            return extended
    return document


def _warnings(rules: Rules, declares_plan: bool) -> list[str]:
    warnings = [
        f"{path} has no rule, as {reason}; add one, or the model loads at tp 1 only"
        for path, reason in rules.unexplained.items()
    ]
    warnings += [
        f"the file fits only configs that state {name}"
        for name in sorted(rules.sizes.must_be_given)
    ]
    if not declares_plan:
        warnings.append("the model has no tp plan, so splits go by the usual names; check them")
    return warnings
