"""Finds the expression that gives what was seen, among those that a model's own code computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tpload.describe import _terms
from tpload.describe._terms import FALSE, INDEX, TRUE, Settings, Term, call, constant, evaluate

DEEPEST_CHOICE = 4
TESTS_TRIED = 3
FEWEST_WITNESSES = 4
"""A number that so few configs gave may be an accident of theirs."""


class Row(NamedTuple):
    """One config, and within a repeat, one of its numbers."""

    sample: int
    index: int | None = None  # type: ignore[assignment]


class _Option(NamedTuple):
    term: Term
    rows: int
    """A bit for each row where it is right or, for a test, true."""


def _bits(flags: Iterable[object]) -> int:
    return sum(1 << place for place, flag in enumerate(flags) if flag)


class Fitter:
    def __init__(self, samples: Sequence[Settings], numbers: Iterable[Term], tests: Iterable[Term]):
        self._samples = samples
        self._numbers, self._tests = (_simplest_first(each) for each in (numbers, tests))
        self._columns: dict[Term, dict[Row, Any]] = {}
        self._indexed: dict[Term, bool] = {}
        self._found: dict[tuple[Any, ...], Term | None] = {}

    def column(self, term: Term, rows: Sequence[Row]) -> list[Any]:
        known = self._columns.setdefault(term, {})
        if term not in self._indexed:
            self._indexed[term] = INDEX in term.walk()
        values = []
        for row in rows:
            at = row if self._indexed[term] else (row.sample, None)
            if at not in known:
                known[Row(*at)] = evaluate(term, self._samples[row.sample], at[1])
            values.append(known[at])  # type: ignore[index]
        return values

    def fit(self, seen: Mapping[Row, Any], first: Sequence[Term] = ()) -> Term | None:
        """None if nothing fits. `first` are candidates that come before all others."""
        is_test = all(isinstance(each, bool) for each in seen.values())
        asked = (is_test, tuple(seen.items()), tuple(first))
        if asked not in self._found:
            self._found[asked] = self._search(list(seen), list(seen.values()), first, is_test)
        if is_test and (found := self._found[asked]) is not None:
            opposite = tuple((row, not value) for row, value in seen.items())
            self._found.setdefault((True, opposite, tuple(first)), _terms.negated(found))
        return self._found[asked]

    def _search(
        self, rows: list[Row], wanted: list[Any], first: Sequence[Term], is_test: bool
    ) -> Term | None:
        everywhere = (1 << len(rows)) - 1
        if len(set(map(repr, wanted))) == 1 and wanted[0] is not None and not first:
            keys = [] if is_test else [each for each in self._numbers if each.sign == "key"]
            return next((k for k in keys if self.column(k, rows) == wanted), constant(wanted[0]))
        candidates = [*first, TRUE, FALSE] if is_test else [*first, *self._numbers]
        if not is_test:
            pairs = {(row.sample, value) for row, value in zip(rows, wanted, strict=True)}
            witnesses = Counter(value for _, value in pairs if value is not None)
            enough = min(FEWEST_WITNESSES, len(pairs))
            candidates += [
                constant(v) for v, n in sorted(witnesses.items()) if n >= enough or v < 2
            ]
        answers: dict[int, Term] = {}
        for term in candidates:
            right = _bits(a == b for a, b in zip(self.column(term, rows), wanted, strict=True))
            if right == everywhere:
                return term
            answers.setdefault(right, term)
        tests: dict[int, Term] = {}
        for term in self._tests:
            values = self.column(term, rows)
            if (true := _bits(values)) not in tests and everywhere ^ true not in tests:
                tests[true] = call("??", term, FALSE) if None in values else term
        options = [[_Option(t, r) for r, t in each.items() if r] for each in (answers, tests)]
        return _Tree(self, rows, *options).grow(everywhere, DEEPEST_CHOICE)


def _simplest_first(terms: Iterable[Term]) -> list[Term]:
    return sorted(dict.fromkeys(terms), key=lambda term: (term.size, INDEX in term.walk()))


class _Tree(NamedTuple):
    fitter: Fitter
    rows: list[Row]
    answers: list[_Option]
    tests: list[_Option]

    def grow(self, rows: int, depth: int) -> Term | None:
        for answer in self.answers:
            if answer.rows & rows == rows:
                return answer.term
        if depth == 0:
            return None
        useful = [test for test in self.tests if 0 != test.rows & rows != rows]
        useful.sort(key=lambda test: self._doubt(rows & test.rows) + self._doubt(rows & ~test.rows))
        best = None
        for test in useful[:TESTS_TRIED]:
            yes = self.grow(rows & test.rows, depth - 1)
            no = yes and self.grow(rows & ~test.rows, depth - 1)
            if yes and no:
                found = self._joined(test, yes, no, rows)
                best = found if best is None or found.size < best.size else best
        return best

    def _doubt(self, rows: int) -> float:
        right = max(((answer.rows & rows).bit_count() for answer in self.answers), default=0)
        return rows.bit_count() - right**2 / rows.bit_count()

    def _joined(self, test: _Option, yes: Term, no: Term, rows: int) -> Term:
        for first, second, where in ((yes, no, test.rows), (no, yes, ~test.rows)):
            known = _bits(each is not None for each in self.fitter.column(first, self.rows))
            if known & rows == where & rows:
                return call("??", first, second)
        joined = _terms.choice(test.term, yes, no)
        # Unlike a choice, && and || are unknown if either side is.
        if joined.sign in ("&&", "||") and None in self.fitter.column(joined, self.rows):
            return call("if", test.term, yes, no)
        return joined
