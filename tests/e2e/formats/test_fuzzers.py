"""A short run of the fuzzers, so that they keep building and finding nothing."""

import shutil

import pytest

from support.programs import ROOT, output_of
from support.web_server import require_remote_stores


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer needs clang")
def test_fuzzers_find_nothing():
    require_remote_stores()
    fuzzers = list(ROOT.glob("tests/fuzz/*_fuzzer.cpp"))
    output = output_of(ROOT / "tests/fuzz/run.sh", 10, deadline=3600)
    assert output.count("no finding") == len(fuzzers)
