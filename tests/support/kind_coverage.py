"""`--require-every-kind` fails a whole run unless each kind was produced by its real condition.

It counts what the tests captured from running nodes. Events that a test emitted do not count.
"""

import pytest

from inferpulse.schema.catalogue import KINDS
from inferpulse.testing import CapturedEvents

AUTOMATIC = {name for name, kind in KINDS.items() if kind.sources != ("hook",)}
seen = set()


def pytest_addoption(parser):
    parser.addoption("--require-every-kind", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure():
    add = CapturedEvents._add

    def add_and_count(captured, event):
        if event.source != "hook":
            seen.add(event.kind)
        add(captured, event)

    CapturedEvents._add = add_and_count


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    seen.update(getattr(node, "workeroutput", {}).get("kinds", ()))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):  # one of pytest-xdist's processes
        session.config.workeroutput["kinds"] = sorted(seen)
    elif session.config.getoption("--require-every-kind") and AUTOMATIC - seen:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--require-every-kind"):
        missing = ", ".join(sorted(AUTOMATIC - seen)) or "none"
        terminalreporter.line(
            f"{len(AUTOMATIC & seen)} of {len(KINDS)} kinds produced; missing: {missing}"
        )
