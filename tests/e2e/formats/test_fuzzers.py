"""A short run of the fuzzers, so that they keep building and finding nothing."""

import shutil

import pytest

from support.programs import ROOT, output_of


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer needs clang")
def test_fuzzers_find_nothing():
    assert output_of(ROOT / "tests/fuzz/run.sh", 10, deadline=3600).count("no finding") == 4
