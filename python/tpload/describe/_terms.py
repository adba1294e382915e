"""Expressions of architecture files as data, with src/model/expression.cpp's meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

Settings: TypeAlias = Mapping[str, Any]
"""A config's values, under dotted keys."""


class Term(NamedTuple):
    sign: str
    parts: tuple[Any, ...] = ()
    """Terms, unless the sign is "key" or "constant"."""

    @property
    def terms(self) -> tuple[Term, ...]:
        return () if self.sign in ("key", "constant") else self.parts

    def walk(self) -> Iterator[Term]:
        yield self
        for each in self.terms:
            yield from each.walk()

    @property
    def size(self) -> int:
        return sum(1 for _ in self.walk())

    @property
    def key_names(self) -> list[str]:
        return [each.parts[0] for each in self.walk() if each.sign == "key"]


def key(name: str) -> Term:
    return Term("key", (name,))


def constant(value: object) -> Term:
    # With the type, since True == 1.
    return Term("constant", (value, type(value).__name__))


def call(sign: str, *terms: Term) -> Term:
    return Term(sign, terms)


INDEX = Term("index")
TRUE, FALSE, ZERO, ONE = map(constant, (True, False, 0, 1))


def _item(items: Any, place: int) -> Any:
    if not isinstance(items, list | str):
        return items
    return items[int(place)] if 0 <= place < len(items) else None


_MEANINGS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "!": lambda a: not a + 0,
    "&&": lambda a, b: bool(a + 0) & bool(b + 0),
    "||": lambda a, b: bool(a + 0) | bool(b + 0),
    "floor": math.floor,
    "ceil": math.ceil,
    "item": _item,
    "has": lambda items, one: one in items if isinstance(items, list | str) else one == items,
    "length": lambda items: len(items) if isinstance(items, list) else 1,
}


def evaluate(term: Term, settings: Settings, index: int | None = None) -> Any:
    """None stands for unknown."""
    sign, parts = term
    if sign == "constant":
        return parts[0]
    if sign == "key":
        value = settings.get(parts[0])
        return None if isinstance(value, int | float) and value < 0 else value
    if sign == "index":
        return index
    values = [evaluate(each, settings, index) for each in parts]
    if sign == "known":
        return values[0] is not None
    if sign == "??":
        return values[1] if values[0] is None else values[0]
    if sign == "if":
        return None if values[0] is None else values[1 if values[0] else 2]
    if None in values:
        return None
    try:
        return _MEANINGS[sign](*values)
    except (ArithmeticError, TypeError, ValueError):
        return None


_LOOSEST_FIRST = ("??", "||", "&&", "== != < <= > >=", "+ -", "* / %", "!")
_BINDING = {sign: level for level, signs in enumerate(_LOOSEST_FIRST) for sign in signs.split()}


def spell(term: Term, name_of: Callable[[Term], str | None], within: int = 0) -> str:
    """`name_of` must name the index, and may name any other term."""
    sign, parts = term
    if (name := name_of(term)) is not None:
        return name
    if sign == "key":
        return str(parts[0])
    if sign == "constant":
        value = parts[0]
        if isinstance(value, str):
            return f"'{value}'"
        return str(value).lower() if value >= 0 else f"(0 - {-value})"
    if sign not in _BINDING:
        return f"{sign}({', '.join(spell(each, name_of) for each in parts)})"
    level = _BINDING[sign]
    if sign == "!":
        return "!" + spell(parts[0], name_of, level)
    on_right = level if sign in ("??", "||", "&&") else level + 1
    text = f"{spell(parts[0], name_of, level)} {sign} {spell(parts[1], name_of, on_right)}"
    return f"({text})" if level < within else text


_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def negated(test: Term) -> Term:
    if test in (TRUE, FALSE):
        return constant(test == FALSE)
    if test.sign in _OPPOSITES:
        return Term(_OPPOSITES[test.sign], test.parts)
    return test.terms[0] if test.sign == "!" else call("!", test)


def choice(test: Term, yes: Term, no: Term) -> Term:
    if yes == no:
        return yes
    if (yes, no) in ((TRUE, FALSE), (FALSE, TRUE)):
        return test if yes == TRUE else negated(test)
    if no in (TRUE, FALSE):
        return call("&&", test, yes) if no == FALSE else call("||", negated(test), yes)
    if yes in (TRUE, FALSE):
        return call("||", test, no) if yes == TRUE else call("&&", negated(test), no)
    return call("if", test, yes, no)
