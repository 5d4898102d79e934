"""What becomes of a `Pulse`'s copies in another process."""

import importlib
import os
import pickle
import subprocess
import sys

import pytest

import inferpulse

MODULE = """
import inferpulse

def build():
    return inferpulse.Pulse()

first, second = build(), build()
first.add_check("database", bool)
first.subscribe(id)
first.engine.describe("engine")
"""


def run_elsewhere(copies, code, **variables):
    """Runs `code` in a new process, in which `copies` have been unpickled one by one."""
    opening = "import pickle, sys\ncopies = [*map(pickle.loads, pickle.load(sys.stdin.buffer))]\n"
    result = subprocess.run(
        [sys.executable, "-c", opening + code],
        input=pickle.dumps(copies),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables},
        capture_output=True,
    )
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode().strip()


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "two_pulses.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("two_pulses")
    del sys.modules["two_pulses"]


def test_copies_taken_at_different_times_add_up_and_other_pulses_stay_apart():
    pulse, other = inferpulse.Pulse(), inferpulse.Pulse()
    pulse.add_check("early", bool)
    frozen = pickle.loads(pickle.dumps(pulse))
    pulse.add_check("late", bool)
    assert frozen is not pulse
    assert list(frozen._checks) == ["early"]
    code = "a, b, other = copies; print(a is b, a is other, sorted(a._checks))"
    copies = [pickle.dumps(one) for one in (pulse, frozen, other)]
    assert run_elsewhere(copies, code) == "True False ['early', 'late']"


def test_a_copy_is_its_modules_own_with_the_senders_settings_and_nothing_twice(module):
    importlib.reload(module)
    code = """
from two_pulses import first, second
print(copies[0] is second, copies[1] is first, list(first._checks), len(first._subscribers))
print(first._get_runtime().config.max_concurrent, first._get_runtime().engine.facts.name)
"""
    copies = [pickle.dumps(module.second), pickle.dumps(module.first)]
    printed = run_elsewhere(copies, code, INFERPULSE_MAX_CONCURRENT="3")
    assert printed == "True True ['database'] 1\nNone engine"


def test_a_module_that_cannot_be_imported_there_is_not_needed(module, tmp_path):
    (tmp_path / "two_pulses.py").write_text("raise KeyError('set only on the driver')")
    code = "print(copies[0] is copies[1], list(copies[0]._checks))"
    assert run_elsewhere([pickle.dumps(module.first)] * 2, code) == "True ['database']"


def test_a_copy_that_arrives_while_the_node_serves_does_not_restart_it():
    middleware = inferpulse.Middleware(print, inferpulse.Config(app_health_path=None))
    code = """
from starlette.testclient import TestClient
middleware, late = copies
TestClient(middleware).get("/health")
middleware.pulse.engine.died()
try:
    pickle.loads(late).check_health()
except RuntimeError as error:
    print(error)
"""
    copies = [pickle.dumps(middleware), pickle.dumps(pickle.dumps(middleware.pulse))]
    printed = run_elsewhere(copies, code, PYTHONWARNINGS="ignore")
    assert printed == "This node needs a restart: engine_dead."
