"""Judges a step that ran tests by their JUnit report, since skipping all of them exits with 0."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from kit.stage import Step, Verdict


def judge(step: Step, report: Path, if_all_skipped: Verdict) -> None:
    try:
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    except (OSError, ElementTree.ParseError):
        step.verdict, step.note = Verdict.FAILED, step.note or "it left no report"
        return
    passed, failed, skipped = 0, [], Counter[str]()
    for case in cases:
        if any(child.tag in ("failure", "error") for child in case):
            failed.append(f"{case.get('classname')}::{case.get('name')}")
        elif (skip := case.find("skipped")) is not None:
            skipped[skip.get("message", "")] += 1
        else:
            passed += 1
    step.results = {"passed": passed, "failed": failed, "skipped": dict(skipped)}
    if step.passed() and passed == 0:
        step.verdict = if_all_skipped
    counts = f"{passed} passed, {len(failed)} failed, {skipped.total()} skipped"
    reasons = f" ({'; '.join(skipped)})" if skipped else ""
    step.note = "; ".join(filter(None, [counts + reasons, step.note]))
