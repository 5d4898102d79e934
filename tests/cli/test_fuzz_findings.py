"""Damaged files that once ended a command with an unexpected error."""

import re

import pytest

from inferpulse.companion.store.journal_reader import MAX_DEPTH
from tests.cli.running import run_in_process
from tests.support.servers import ROOT

JOURNAL = (ROOT / "tests/export/fixtures/format-1.jsonl").read_text()
INCIDENT = (ROOT / "tests/export/fixtures/format-1-incident.json").read_text()


def with_nesting(text, depth):
    return text.replace('"data":{"', f'"data":{{"deep":{"[" * depth}{"]" * depth},"', 1)


@pytest.mark.parametrize("content", [JOURNAL, INCIDENT], ids=["journal", "incident"])
def test_times_too_small_to_divide_by_still_give_a_waterfall(content, tmp_path):
    path = tmp_path / "edited"
    path.write_text(re.sub(r'"(start_s|duration_s)":[^,}]+', r'"\1":5e-324', content))
    result = run_in_process("explain", "d9407cd7e436186095a7", "--file", path)
    assert (result.code, result.err) == (0, "")
    assert re.search(r"^decode +0 +<1 ms", result.out, re.MULTILINE)


def test_a_line_that_is_nested_too_deeply_to_print_is_skipped(tmp_path):
    path = tmp_path / "edited"
    path.write_text(with_nesting(JOURNAL, MAX_DEPTH - 2))
    assert run_in_process("report", path, "--json").json["journal"]["skipped_lines"] == 0
    path.write_text(with_nesting(JOURNAL, MAX_DEPTH - 1))
    result = run_in_process("report", path, "--json")
    assert (result.code, result.json["journal"]["events"]) == (0, 38)
    assert "line 1: nested more than 500 levels deep" in result.err


def test_an_incident_that_is_nested_too_deeply_to_print_is_refused_with_the_cause(tmp_path):
    path = tmp_path / "edited"
    path.write_text(with_nesting(INCIDENT, MAX_DEPTH))
    result = run_in_process("report", path, "--json")
    assert (result.code, result.out) == (6, "")
    assert "nested more than 500 levels deep" in result.err
