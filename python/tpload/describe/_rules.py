"""Turns what was seen of many configs into one tree of modules, with its splits."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from tpload.describe._document import nested
from tpload.describe._fit import Fitter, Row
from tpload.describe._observation import Seen
from tpload.describe._samples import Sampler
from tpload.describe._sizes import Sizes, plausible_tests
from tpload.describe._splits import NOT_UNDERSTOOD
from tpload.describe._terms import ONE, TRUE, Term, call, constant, key

HEADS = re.compile(r".*heads?(_per_layer)?")
KV_HEADS = re.compile(r".*(key_value|kv)_heads?.*")
QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
USUAL_SPLITS = {"vocabulary": "vocab", "expert": "expert_ffn", "shared": "shared_ffn"}


class NoRuleError(Exception):
    """Says what could not be explained."""


class Instance(NamedTuple):
    row: Row
    content: Any
    """A tensor as seen, or a module's children by name."""


@dataclass
class Cut:
    """A split, until its query heads have met their KV heads."""

    kind: str
    count: Term
    unit: Term
    role: str
    repeat: str
    groups: Term | None = None


@dataclass
class Rules:
    sizes: Sizes
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Attributes by dotted path, parents first."""
    splits: dict[str, dict[str, str]] = field(default_factory=dict)
    examples: dict[str, Seen] = field(default_factory=dict)
    unexplained: dict[str, str] = field(default_factory=dict)
    """Why a path has no rule."""


def find_rules(sampler: Sampler) -> Rules:
    return _RuleFinder(sampler).find()


def _tensors_in(content: Any) -> Iterator[Seen]:
    if isinstance(content, Seen):
        yield content
    else:
        for child in content.values():
            yield from _tensors_in(child)


class _RuleFinder:
    def __init__(self, sampler: Sampler) -> None:
        self._samples = [each for each in sampler.samples if each.model]
        settings, trace = [each.settings for each in self._samples], sampler.model_trace
        read = [*trace.read, *trace.stray, *(n for n in settings[0] if "tie_word" in n)]
        tests = [*trace.tests, *plausible_tests(settings, read)]
        self._fitter = Fitter(settings, trace.numbers, tests)
        self._rules = Rules(Sizes(sampler))
        self._cuts: dict[str, tuple[int, list[Cut]]] = {}
        self._shapes_of_weights: dict[str, list[Term]] = {}

    def find(self) -> Rules:
        roots = [
            Instance(Row(number), nested(each.model.tensors))
            for number, each in enumerate(self._samples)
            if each.model
        ]
        self._add_children("", roots, "", is_in_class=False)
        # Weights have the first choice of names.
        for path in sorted(self._cuts, key=lambda path: not path.endswith(".weight")):
            axis, cuts = self._cuts[path]
            names = [self._split_name(path, cut) for cut in cuts]
            self._rules.nodes[path]["@shape"][axis] = names if len(names) > 1 else names[0]
        return self._rules

    def _fit(
        self,
        instances: list[Instance],
        measure: Callable[[Any], Any],
        what: str,
        likely: Sequence[Term] = (),
    ) -> Term:
        seen: dict[Row, Any] = {}
        for row, content in instances:
            if seen.setdefault(row, measure(content)) != measure(content):
                raise NoRuleError(f"{what} differs within a layer")
        found = self._fitter.fit(seen, likely)
        if found is None:
            raise NoRuleError(f"{what} follows from no settings that were found")
        return found

    def _add_children(
        self, path: str, instances: list[Instance], repeat: str, is_in_class: bool
    ) -> None:
        names = list(dict.fromkeys(name for each in instances for name in each.content))
        numbered = [
            Instance(row, {name: child for name, child in content.items() if name.isdigit()})
            for row, content in instances
        ]
        if len({len(each.content) for each in numbered}) > 1:
            self._add_repeat(path, numbered, repeat, is_in_class)
            names = [name for name in names if not name.isdigit()]
        if "experts" in names:  # So that the others find their condition named after these.
            with contextlib.suppress(NoRuleError):
                self._condition("experts", instances, repeat)
        for name in names:
            self._add(f"{path}.{name}".lstrip("."), name, instances, repeat, is_in_class)
        self._group_heads(path)

    def _add(
        self, path: str, name: str, holders: list[Instance], repeat: str, is_in_class: bool
    ) -> None:
        instances = [Instance(row, content[name]) for row, content in holders if name in content]
        node = self._rules.nodes[path] = {}
        try:
            node["@if"] = self._condition(name, holders, repeat)
            if len({isinstance(each.content, Seen) for each in instances}) > 1:
                raise NoRuleError("it is now a tensor and now a module")
            if isinstance(instances[0].content, Seen):
                self._add_tensor(path, instances, repeat)
            else:
                self._add_module(path, instances, repeat, is_in_class)
        except NoRuleError as error:
            del self._rules.nodes[path]
            self._rules.unexplained[path] = str(error)

    def _condition(self, name: str, holders: list[Instance], repeat: str) -> bool | str:
        test = self._fit(holders, lambda content: name in content, "whether it exists")
        suggestion = "sparse" if name == "experts" else f"has_{name}"
        return test == TRUE or self._rules.sizes.condition(test, repeat, suggestion)

    def _add_module(
        self, path: str, instances: list[Instance], repeat: str, is_in_class: bool
    ) -> None:
        row, content = instances[0]
        model = self._samples[row.sample].model
        assert model
        held = [name for seen in _tensors_in(content) for name in seen.held_as]
        for module, class_name in () if is_in_class else model.classes.items():
            if all(name.startswith(module + ".") for name in held):
                self._rules.nodes[path]["@class"] = class_name
                is_in_class = True
                break
        self._add_children(path, instances, repeat, is_in_class)

    def _add_repeat(
        self, path: str, holders: list[Instance], repeat: str, is_in_class: bool
    ) -> None:
        if any(
            len(each.content) != max(map(int, each.content), default=-1) + 1 for each in holders
        ):
            raise NoRuleError("its numbers have gaps")
        are_experts = all(seen.is_of_expert for seen in _tensors_in(holders[0].content))
        suggestion = "experts" if are_experts else "layers"
        if suggestion in self._rules.sizes.definitions and not are_experts:
            suggestion = "_".join(path.split(".")[-2:]).translate({ord(c): None for c in "{}"})
        size = self._rules.sizes.count(self._fit(holders, len, "its length"), repeat, suggestion)
        instances = [
            Instance(row if repeat else Row(row.sample, int(number)), child)
            for row, content in holders
            for number, child in content.items()
        ]
        path = f"{path}.{{{size}}}"
        self._rules.nodes[path] = {"@expert": True} if are_experts else {}
        if isinstance(instances[0].content, Seen):
            self._add_tensor(path, instances, repeat or size)
        else:
            self._add_module(path, instances, repeat or size, is_in_class)

    def _add_tensor(self, path: str, instances: list[Instance], repeat: str) -> None:
        first: Seen = instances[0].content
        if any(each.content.split == NOT_UNDERSTOOD for each in instances):
            raise NoRuleError("its split is no run of rows")
        if len({_form_of(each.content) for each in instances}) > 1:
            raise NoRuleError("its axes or its split differ between layers or configs")
        # Few configs have a bias, too few to tell its length from an accident: its weight tells.
        module, _, leaf = path.rpartition(".")
        likely = (
            self._shapes_of_weights.setdefault(module, []) if leaf in ("weight", "bias") else []
        )
        shape: list[Any] = [None] * len(first.shape)
        for axis in range(len(shape)):
            if not first.split or axis != first.split.axis:
                likely.append(self._extent(instances, axis, likely if leaf == "bias" else ()))
                text = self._rules.sizes.spelled(likely[-1], repeat)
                shape[axis] = int(text) if text.isdigit() else text
        node: dict[str, Any] = {"@shape": shape}
        if first.is_stack:
            node["@stacks_experts"] = True
        if tied_to := next((c.tied_to for _, c in instances if c.tied_to), None):
            test = self._fit(instances, lambda seen: seen.tied_to == tied_to, "its tie")
            node |= {"@tied_to": tied_to, "@tied_if": self._rules.sizes.spelled(test, repeat)}
        if first.split:
            cuts = []
            for place in range(len(first.split.sections)):
                likely.append(self._length(instances, place, likely if leaf == "bias" else ()))
                cuts.append(self._cut(instances, place, likely[-1], repeat))
            self._cuts[path] = first.split.axis, cuts
        self._rules.nodes[path] |= node
        self._rules.examples[path] = first

    def _extent(self, instances: list[Instance], axis: int, likely: Sequence[Term]) -> Term:
        """Parts that are joined only for saving have a sum that the model never computes."""
        try:
            return self._fit(instances, lambda seen: seen.shape[axis], "its shape", likely)
        except NoRuleError:
            parts = zip(*(seen.part_shapes for _, seen in instances), strict=True)
            rows = [each.row for each in instances]
            terms = [
                self._fit(list(map(Instance, rows, shapes)), itemgetter(axis), "its shape")
                for shapes in parts
            ]
            if len(terms) < 2:
                raise
            return functools.reduce(functools.partial(call, "+"), terms)

    def _length(self, instances: list[Instance], place: int, likely: Sequence[Term]) -> Term:
        return self._fit(_lengths_of(instances, place), int, "its shape", likely)

    def _cut(self, instances: list[Instance], place: int, length: Term, repeat: str) -> Cut:
        _, role, unit = instances[0].content.split.sections[place]
        lengths = _lengths_of(instances, place)
        rows = [each.row for each in lengths]
        for heads in _heads_in(length) if role == "attention" else ():
            counts = self._fitter.column(heads, rows)
            pairs = list(zip(lengths, counts, strict=True))
            if all(type(n) is int and n and each.content % n == 0 for each, n in pairs):
                widths = {e.row: e.content // n for e, n in pairs}
                if width := self._fitter.fit(widths):
                    kind = "kv_heads" if KV_HEADS.fullmatch(heads.key_names[0]) else "heads"
                    return Cut(kind, heads, width, role, repeat)
        return Cut(role if role == "vocabulary" else "rows", length, constant(unit), role, repeat)

    def _group_heads(self, path: str) -> None:
        inside = re.compile(re.escape(path) + r"(\.[^.]+){1,2}")
        cuts = [c for name, (_, own) in self._cuts.items() if inside.fullmatch(name) for c in own]
        counts = {cut.count for cut in cuts if cut.kind == "kv_heads"}
        for cut in cuts if len(counts) == 1 else ():
            if cut.kind == "heads":
                [cut.groups] = counts

    def _split_name(self, path: str, cut: Cut) -> str:
        terms = {"count": cut.count, "groups": cut.groups, "unit": cut.unit}
        spec = {"kind": cut.kind} | {
            name: self._rules.sizes.spelled(term, cut.repeat)
            for name, term in terms.items()
            if term not in (None, ONE)
        }
        splits = self._rules.splits
        if same := next((name for name, each in splits.items() if each == spec), None):
            return same
        by_kind = {"heads": "query", "kv_heads": "key_value"}
        usual = USUAL_SPLITS.get(cut.role) or by_kind.get(cut.kind, "ffn")
        if re.search(r"\.(q|q_b|kv_b)_proj\.", path) and any(".kv_b_" in n for n in self._cuts):
            usual = "latent_key_value" if ".kv_b_" in path else "latent_query"
        own = re.sub(r"\.(weight|bias)$", "", path).rpartition(".")[2] + "_rows"
        names = itertools.chain([usual], (own + "_" * n for n in itertools.count()))
        name = next(n for n in names if n not in splits and n not in self._rules.sizes.definitions)
        splits[name] = spec
        return name


def _lengths_of(instances: list[Instance], place: int) -> list[Instance]:
    """Of one section of a split axis, in its units."""
    unit = instances[0].content.split.sections[place][2]
    return [Instance(row, seen.split.sections[place].length // unit) for row, seen in instances]


def _form_of(seen: Seen) -> tuple[Any, ...]:
    sections = tuple(each[1:] for each in seen.split.sections) if seen.split else ()
    return len(seen.shape), seen.split.axis if seen.split else None, sections, seen.is_stack


def _heads_in(length: Term) -> list[Term]:
    """What may count the heads that make up a length. If it names several, no one of them does."""
    named = [name for name in dict.fromkeys(length.key_names) if HEADS.fullmatch(name)]
    if len(named) > 1:
        # The width of a head may be the model's, divided by the number of query heads.
        divisors = {
            n for each in length.walk() if each.sign == "/" for n in each.terms[1].key_names
        }
        named = [name for name in named if name not in divisors]
        if len(named) != 1:
            return []
    if named:
        return [each for each in length.walk() if each.key_names[:1] == named][::-1][:2]
    sections = dict.fromkeys(name[: name.rfind(".") + 1] for name in length.key_names)
    return [key(section + name) for section in sections for name in QUERY_HEADS]
