"""Rules of docs/architecture.md that the import contracts cannot express."""

import ast
from pathlib import Path

import inferpulse

PACKAGE = Path(inferpulse.__file__).parent


def assignments_through(names):
    """The files that assign to an attribute of anything with one of these names."""
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and {part.lstrip("_") for part in ast.unparse(node.value).split(".")} & names
    }


def test_only_the_transitions_change_a_request():
    writers = assignments_through({"record"})
    assert writers
    assert {path.rpartition("/")[0] for path in writers} == {
        "companion/analysis/requests/transitions"
    }


def test_nothing_assigns_to_the_runtimes_parts_from_outside():
    parts = {"runtime", "common", "parts", "node", "bus", "gate", "drain", "hardware", "store"}
    assert assignments_through(parts) == set()


def test_the_root_holds_four_modules():
    names = {path.name for path in PACKAGE.glob("*.py")}
    assert names == {"__init__.py", "pulse.py", "testing.py", "version.py"}
