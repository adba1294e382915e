"""Names the settings that shapes depend on, and says how each follows from a config.json."""

from __future__ import annotations

import itertools
from typing import Any

from tpload.describe import _terms
from tpload.describe._fit import Fitter, Row
from tpload.describe._samples import LAYERS, Sampler
from tpload.describe._terms import FALSE, INDEX, ONE, Term, call, constant, evaluate, key, spell

USUAL_NAMES = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn_size",
    "moe_intermediate_size": "expert_size",
    "num_experts": "experts",
    "num_local_experts": "experts",
    "n_routed_experts": "experts",
    "q_lora_rank": "q_rank",
    "kv_lora_rank": "kv_rank",
    "qk_nope_head_dim": "plain_dim",
    "qk_rope_head_dim": "rotary_dim",
    "tie_word_embeddings": "tied",
}
"""Those of the built-in files, whose definitions can then be inherited."""


def plausible_tests(settings: list[dict[str, Any]], names: list[str]) -> list[Term]:
    """Those that leave no trace: of flags, of None, and of a list that is built in pieces."""
    tests = [call("<", INDEX, constant(count)) for count in range(1, 5)]
    for name in names:
        values = [each.get(name) for each in settings]
        kinds = {type(each) for each in values}
        tests += [call("known", key(name))] * (type(None) in kinds)
        tests += [key(name)] * (bool in kinds)
        if int in kinds and LAYERS.fullmatch(name):
            tests.append(call("==", INDEX, call("-", key(name), ONE)))
        elif int in kinds and ("layer" in name or "dense" in name):
            tests.append(call("<", INDEX, key(name)))
        if str in kinds:
            texts = sorted({each for each in values if isinstance(each, str)})
            tests += [call("==", key(name), constant(each)) for each in texts]
        items = [item for each in values if isinstance(each, list) for item in each]
        for text in sorted({each for each in items if isinstance(each, str)}):
            tests.append(call("==", call("item", key(name), INDEX), constant(text)))
        if any(type(each) is int for each in items):
            tests += [call("has", key(name), INDEX), call("item", key(name), INDEX)]
    return tests


def _is_setting(term: Term) -> bool:
    """Whether it is as much as should be asked of a config at once."""
    if term.sign in ("==", "item", "has", "length"):
        first = term.terms[0]
        if term.sign != "==":
            return first.sign == "key"
        return first.sign == "item" and isinstance(evaluate(term.terms[1], {}), str)
    return term.sign == "key"


class Sizes:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.definitions: dict[str, str] = {}
        self.keys_read: dict[str, None] = {}
        self.must_be_given: set[str] = set()
        """Settings that the class works out in a way that was not found."""
        self._names: dict[tuple[Term, str], str] = {}
        self._counts: dict[str, Term] = {}
        self._given = [sampler.as_read(each) for each in sampler.samples]
        varied = list(dict.fromkeys(name for each in sampler.samples for name in each.given))
        trace = sampler.config_trace
        tests = [*trace.tests, *plausible_tests(self._given, varied)]
        self._fitter = Fitter(self._given, [*map(key, varied), *trace.numbers], tests)

    def spelled(self, term: Term, repeat: str) -> str:
        """In terms of sizes. `repeat` is the size whose index it may depend on."""

        def name_of(part: Term) -> str | None:
            if part == INDEX:
                return f"{repeat}.index"
            if part.sign == "!=" and _is_setting(_terms.negated(part)):
                return f"!{name_of(_terms.negated(part))}"
            if part.sign == "??" and part.terms[0].sign == "key" and part.terms[1] != FALSE:
                return self._setting_or_default(part, repeat)
            return self._setting(part, repeat) if _is_setting(part) else None

        return spell(term, name_of)

    def condition(self, test: Term, repeat: str, suggestion: str) -> str:
        if (name := self._names.get((_terms.negated(test), repeat))) is not None:
            return f"!{name}"
        text = self.spelled(test, repeat)
        if text.removeprefix("!").isidentifier():
            return text
        return self._names.get((test, repeat)) or self._define(suggestion, test, repeat, text)

    def count(self, term: Term, repeat: str, suggestion: str) -> str:
        """The name of a repeat's size."""
        name = self._names.get((term, ""))
        if name is None and _is_setting(term) and INDEX not in term.walk():
            name = self._setting(term, "", suggestion)
        elif name is None:
            name = self._define(suggestion, term, "", self.spelled(term, repeat))
        self._counts[name] = term
        return name

    def _define(self, suggestion: str, term: Term, repeat: str, text: str) -> str:
        names = (suggestion + "_" * underscores for underscores in itertools.count())
        name = next(each for each in names if each not in self.definitions)
        self._names[term, repeat] = name
        self.definitions[name] = text
        return name

    def _setting(self, term: Term, repeat: str, suggestion: str = "") -> str:
        repeat = repeat if INDEX in term.walk() else ""
        if (term, repeat) not in self._names:
            found = self._derivation(term, repeat)
            self.keys_read |= dict.fromkeys(found.key_names)
            text = spell(found, lambda part: f"{repeat}.index" if part == INDEX else None)
            self._define(suggestion or _name_for(term), term, repeat, text)
        return self._names[term, repeat]

    def _setting_or_default(self, term: Term, repeat: str) -> str:
        setting, default = term.terms
        if (term, repeat) not in self._names:
            found = self._derivation(setting, "")
            self.keys_read |= dict.fromkeys(found.key_names)
            text = f"{spell(found, lambda _: None)} ?? {self.spelled(default, repeat)}"
            self._define(_name_for(setting), term, repeat, text)
        return self._names[term, repeat]

    def _derivation(self, term: Term, repeat: str) -> Term:
        seen = {}
        for number, sample in enumerate(self._sampler.samples):
            count = evaluate(self._counts[repeat], sample.settings) if repeat else None
            for index in range(int(count or 0)) if repeat else [None]:
                seen[Row(number, index)] = evaluate(term, sample.settings, index)
        stated = dict(zip(seen, self._fitter.column(term, list(seen)), strict=True))
        unstated = {row: value for row, value in seen.items() if stated[row] != value}
        if unstated and all(stated[row] is None for row in unstated):
            default = self._fitter.fit({row: seen[row] for row in seen if stated[row] is None})
            if default is not None:
                return call("??", term, default)
        found = self._fitter.fit(seen, [term])
        if found is None:
            self.must_be_given.update(term.key_names)
        return found or term


def _name_for(term: Term) -> str:
    name = term.key_names[0]
    section, _, leaf = name.rpartition(".")
    section = section.replace("_config", "").replace(".", "_")
    if term.sign == "==":
        return "is_" + "".join(c if c.isalnum() else "_" for c in term.terms[1].parts[0])
    own = {"item": f"{leaf}_item", "has": f"in_{leaf}", "length": f"{leaf}_length"}.get(term.sign)
    return "_".join(filter(None, (section, own or USUAL_NAMES.get(leaf, leaf))))
