"""A short run of each harness, so that none can rot. `python -m fuzz` does the real search."""

import os
import re
import subprocess
import sys

import pytest

from fuzz.targets import NAMES
from tests.support.servers import ROOT

RUNS = 250
# Imported as Python starts, before atheris is.
PLANTED_BUG = """
from inferpulse.server.wire import framing

feed = framing.SseFramer.feed
framing.SseFramer.feed = lambda self, chunk: feed(self, chunk.lstrip(b"\\n"))
"""


def fuzz(folder, *arguments, runs=RUNS):
    paths = os.pathsep.join([str(folder), *sys.path])
    return subprocess.run(
        [sys.executable, "-m", "fuzz", *arguments, f"--runs={runs}", "--seed=1"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": paths, "TMPDIR": str(folder)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("names", "runs"), [([name for name in NAMES if name != "history"], RUNS), (["history"], 10)]
)
def test_each_harness_runs_under_coverage_and_finds_nothing(tmp_path, names, runs):
    result = fuzz(tmp_path, *names, runs=runs)
    assert result.returncode == 0, result.stdout + result.stderr
    reports = re.findall(r"(\w+): (\d+) runs, (\d+) edges", result.stdout)
    assert [name for name, _, _ in reports] == names
    assert all(int(done) >= runs and int(edges) > 0 for _, done, edges in reports)
    assert not list(tmp_path.glob("fuzz-*"))


def test_a_planted_bug_is_found_and_its_input_can_be_replayed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANTED_BUG)
    result = fuzz(tmp_path, "response")
    assert result.returncode == 1
    assert result.stdout.startswith("AssertionError: whole:")
    (found,) = re.findall(r"--replay (\S+)", result.stdout)
    assert "AssertionError: whole:" in fuzz(tmp_path, "response", "--replay", found).stderr
