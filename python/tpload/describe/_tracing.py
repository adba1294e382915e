"""Runs a model's own code on numbers that remember which settings they were computed from."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from tpload.describe._terms import INDEX, ONE, ZERO, Term, call, constant, key

SECTION = "_tpload_section"
"""The attribute that tells a nested config, and its copies, where it lies."""


@dataclass
class Trace:
    """What the code computed, tested and read. The dicts serve as ordered sets."""

    numbers: dict[Term, None] = field(default_factory=dict)
    tests: dict[Term, None] = field(default_factory=dict)
    read: dict[str, None] = field(default_factory=dict)
    stray: dict[str, object] = field(default_factory=dict)
    """Keys that it looked for though no config class has them, with values of their kind."""

    current: ClassVar[Trace]


Trace.current = Trace()


def _term_of(value: object) -> Term | None:
    if isinstance(value, Traced):
        return value.term
    return constant(value) if isinstance(value, int | float | str) else None


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, Traced) else value


def _combined(sign: str, left: Term, right: Term) -> Term:
    if sign == "//":
        return left if right == ONE else call("floor", call("/", left, right))
    neutral = {"+": ZERO, "-": ZERO, "*": ONE, "/": ONE}.get(sign)
    if right == neutral:
        return left
    return right if left == neutral and sign in "+*" else call(sign, left, right)


def _arithmetic(sign: str, method: str, is_reflected: bool = False) -> Callable[..., Any]:
    def compute(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        a, b = _plain(left), _plain(right)
        result = getattr(float(a) if isinstance(b, float) else a, method)(b)
        return traced(result, _combined(sign, _term_of(left) or ONE, _term_of(right) or ONE))

    return compute


def _comparison(sign: str, method: str) -> Callable[..., Any]:
    def compare(self: Traced, other: Any) -> Any:
        if (term := _term_of(other)) is not None:
            Trace.current.tests[call("==" if sign == "!=" else sign, self.term, term)] = None
        own, other = self.plain, _plain(other)
        is_mixed = isinstance(own, int) and isinstance(other, float)
        return getattr(float(own) if is_mixed else own, method)(other)

    return compare


class Traced:
    term: Term
    plain: Any

    __eq__, __ne__ = _comparison("==", "__eq__"), _comparison("!=", "__ne__")

    def __hash__(self) -> int:
        return hash(self.plain)

    def __deepcopy__(self, memo: object) -> Traced:
        return self


class _Number(Traced):
    __add__, __radd__ = _arithmetic("+", "__add__"), _arithmetic("+", "__add__", True)
    __sub__, __rsub__ = _arithmetic("-", "__sub__"), _arithmetic("-", "__sub__", True)
    __mul__, __rmul__ = _arithmetic("*", "__mul__"), _arithmetic("*", "__mul__", True)
    __mod__, __rmod__ = _arithmetic("%", "__mod__"), _arithmetic("%", "__mod__", True)
    __truediv__ = _arithmetic("/", "__truediv__")
    __rtruediv__ = _arithmetic("/", "__truediv__", True)
    __floordiv__ = _arithmetic("//", "__floordiv__")
    __rfloordiv__ = _arithmetic("//", "__floordiv__", True)
    __lt__, __le__ = _comparison("<", "__lt__"), _comparison("<=", "__le__")
    __gt__, __ge__ = _comparison(">", "__gt__"), _comparison(">=", "__ge__")

    def __bool__(self) -> bool:
        Trace.current.tests[call("==", self.term, ZERO)] = None
        return bool(self.plain)

    def __floor__(self) -> Any:
        return traced(self.plain.__floor__(), call("floor", self.term))

    def __ceil__(self) -> Any:
        return traced(self.plain.__ceil__(), call("ceil", self.term))


class _Int(_Number, int):
    pass


class _Float(_Number, float):
    pass


class _Text(Traced, str):
    pass


class _List(list[Any]):
    term: Term

    def __getitem__(self, place: Any) -> Any:
        item = super().__getitem__(place)
        if isinstance(place, slice):
            return item
        at = _term_of(place if place >= 0 else place + traced(len(self), call("length", self.term)))
        return traced(_plain(item), call("item", self.term, at or ZERO))

    def __contains__(self, item: object) -> bool:
        if (term := _term_of(item)) is not None:
            Trace.current.tests[call("has", self.term, term)] = None
        return _plain(item) in map(_plain, super().__iter__())


def traced(value: Any, term: Term) -> Any:
    if isinstance(value, bool):
        Trace.current.tests[term] = None
    elif type(value) in (list, tuple):
        # Loops and unpacking get these; the place that they stand for is found later.
        items = _List(traced(each, call("item", term, INDEX)) for each in value)
        items.term = term
        Trace.current.numbers[call("length", term)] = None
        return items
    elif type(value) is dict and term.sign == "key":
        return {name: traced(each, key(f"{term.parts[0]}.{name}")) for name, each in value.items()}
    elif kind := {int: _Int, float: _Float, str: _Text}.get(type(value)):
        result = kind(value)
        result.term, result.plain = term, value
        if kind is _Int:
            Trace.current.numbers[term] = None
        return result
    return value


def untraced(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [untraced(each) for each in value]
    if isinstance(value, dict):
        return {name: untraced(each) for name, each in value.items()}
    return _plain(value)


class _IntType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, value: Any = 0, *more: Any) -> Any:
        if isinstance(value, _Number):
            return value if isinstance(value, _Int) else value.__floor__()
        return int(value, *more)


def _range(*limits: Any) -> Any:
    numbers = range(*limits)
    is_count = len(limits) == 1 and isinstance(limits[0], Traced) and len(numbers) < 1000
    return [traced(each, INDEX) for each in numbers] if is_count else numbers


def _enumerate(items: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
    return ((traced(i, INDEX) + start, item) for i, item in enumerate(items))


def _getattr(owner: object, name: str, *default: Any) -> Any:
    if not (default and isinstance(owner, PreTrainedConfig)) or hasattr(owner, name):
        return getattr(owner, name, *default)
    setting, [value] = vars(owner).get(SECTION, "") + name, default
    Trace.current.stray.setdefault(setting, _plain(value))
    term = _term_of(value)
    return traced(_plain(value), call("??", key(setting), term)) if term else value


# The real ones give plain numbers, whatever they are given.
_BUILTINS = {
    "int": _IntType("int", (), {}),
    "range": _range,
    "enumerate": _enumerate,
    "getattr": _getattr,
}


def _is_models_own(module: str) -> bool:
    is_code = module.startswith(("transformers.models.", "transformers_modules."))
    return is_code and not module.startswith("transformers.models.auto")


@functools.lru_cache(maxsize=1)
def _namespaces_of_models(_modules_imported: int) -> list[dict[str, Any]]:
    return [vars(each) for name, each in list(sys.modules.items()) if _is_models_own(name)]


@contextlib.contextmanager
def tracing(trace: Trace, of_attributes: bool) -> Iterator[None]:
    """With `of_attributes`, what a model reads from its config stands for that setting."""
    read_attribute: Any = PreTrainedConfig.__getattribute__

    def read_traced(config: Any, name: str) -> Any:
        value = read_attribute(config, name)
        reader = sys._getframe(1).f_globals["__name__"]
        if name.startswith("_") or not (reader == __name__ or _is_models_own(reader)):
            return value
        own = read_attribute(config, "__dict__")
        name = type(config).attribute_map.get(name, name)
        if name not in own or isinstance(value, PreTrainedConfig):
            return value
        trace.read[own.get(SECTION, "") + name] = None
        return traced(value, key(own.get(SECTION, "") + name))

    Trace.current = trace
    modules = _namespaces_of_models(len(sys.modules))
    added = [(names, name) for names in modules for name in _BUILTINS if name not in names]
    for names, name in added:
        names[name] = _BUILTINS[name]
    if of_attributes:
        PreTrainedConfig.__getattribute__ = read_traced  # type: ignore[method-assign]
    try:
        yield
    finally:
        PreTrainedConfig.__getattribute__ = read_attribute  # type: ignore[method-assign]
        for names, name in added:
            del names[name]
        Trace.current = Trace()
