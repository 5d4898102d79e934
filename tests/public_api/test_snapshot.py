"""Documented names keep working: each line of `released.txt` must still be true of the code."""

import os
from pathlib import Path

import pytest

import inferpulse
from inferpulse.companion.export.prometheus.exposition import family_name
from tests.public_api import declared_facts as declared
from tests.public_api import snapshot
from tests.public_api.manual import documented
from tests.public_api.node_facts import node_facts
from tests.public_api.python_facts import function_facts, python_facts
from tests.support.client import TOKEN
from tests.support.scripted_app import create_app

RELEASED = Path(__file__).with_name("released.txt")


@pytest.fixture
def node(fake_driver, collector, serve, tmp_path):
    """With GPUs, limits and both exporters, so that no part of its state is empty."""
    config = inferpulse.Config(
        admin_token=TOKEN,
        strict=True,
        max_concurrent=4,
        journal_dir=tmp_path / "journal",
        export=collector.export(),
    )
    return serve(inferpulse.Middleware(create_app(), config))


def test_the_public_api_is_the_released_one(node):
    facts = {
        *python_facts(),
        *declared.setting_facts(),
        *declared.command_facts(),
        *declared.metric_facts(),
        *declared.event_facts(),
        *node_facts(node),
    }
    if os.environ.get(snapshot.ADD_SWITCH) == "1":
        snapshot.add(RELEASED, documented(facts))
    if message := snapshot.differences(RELEASED, {line for line, *_ in facts}, documented(facts)):
        pytest.fail(message, pytrace=False)


def test_only_what_a_user_page_shows_is_public():
    public = documented(python_facts())
    assert "python inferpulse.Request.tokens(index) can be given by name" in public
    assert "python inferpulse.engines.StepLog exists" in public
    assert not [line for line in public if "StepLog.restart" in line or "on_step_end" in line]


def test_no_series_that_a_node_serves_escapes_the_snapshot(node):
    node.ended(node.post(stream=True))
    lines = node.http.get("/metrics").text.splitlines()
    served = {line.split()[2].removesuffix("_total") for line in lines if line.startswith("# TYPE")}
    assert served
    assert served <= {family_name(metric) for metric in declared.declared_metrics()}


def test_a_removed_line_is_told_from_a_new_one_and_adding_cannot_hide_it(tmp_path):
    path, shown = tmp_path / "released.txt", {"added"}
    true = {"no longer shown", "added", "internal"}
    path.write_text("no longer shown\nremoved\n")
    broken, removed, new, added = snapshot.differences(path, true, shown).splitlines()
    assert (broken[:7], removed, new[:4], added) == ("BROKEN:", "- removed", "NEW:", "+ added")
    assert snapshot.ADD_COMMAND in new
    snapshot.add(path, shown)
    assert path.read_text() == "added\nno longer shown\nremoved\n"
    assert snapshot.differences(path, true, shown).splitlines() == [broken, removed]


@pytest.mark.parametrize(
    ("parameters", "breaks"),
    [
        ("a: int, b: int = 1, c: int = 2", False),
        ("a: int | None, b: int = 1", False),
        ("a: int, *, b: int = 1", True),
        ("a: int, /, b: int = 1", True),
        ("a: int, c: int = 2, b: int = 1", True),
        ("a: int, b: int = 1, *, c: int", True),
    ],
)
def test_a_new_signature_removes_a_line_only_if_it_breaks_a_caller(parameters, breaks):
    def facts_of(parameters):
        names = {}
        exec(f"def f({parameters}) -> None: ...", names)
        return set(function_facts("f", names["f"], [], skip=0))

    assert bool(facts_of("a: int, b: int = 1") - facts_of(parameters)) == breaks
