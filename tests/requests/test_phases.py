"""A timeline that is rebuilt from a journal has the phases that the live one had."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins

from inferpulse_app.records.journal import parse_entry
from inferpulse_app.records.rebuild import rebuild
from tests.requests.tracking import Tracked


def phases(timeline):
    return [
        (p["name"], p["index"], round(p["start_s"], 3), round(p["duration_s"], 3), p["open"])
        for p in timeline["phases"]
    ]


def rebuilt(timeline, without=()):
    lines = [parse_entry(e) for e in timeline["events"] if e["kind"] not in without]
    return to_builtins(rebuild(lines))


def preempt(request, index):
    yield request.preempted(index=index)
    yield request.resumed(index=index)


def life(request, index, in_prefill, in_decode):
    """Yields after each report."""
    yield request.queued(index=index)
    yield request.prefill_started(9, index=index)
    for _ in range(in_prefill):
        yield from preempt(request, index)
    yield request.tokens(index=index)
    for _ in range(in_decode):
        yield from preempt(request, index)
        yield request.tokens(index=index)
    yield request.finished("stop", index=index)


@given(
    preemptions=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=2),
    random=st.randoms(),
)
def test_for_any_interleaving_of_preempted_sequences(preemptions, random):
    tracked = Tracked()
    tracked.request.tokenization_started()
    tracked.clock.advance(0.5)
    tracked.request.tokenization_completed(9)
    running = [life(tracked.request, index, *counts) for index, counts in enumerate(preemptions)]
    while running:
        sequence = random.choice(running)
        tracked.clock.advance(0.125)
        if next(sequence, "ended") == "ended":
            running.remove(sequence)
    timeline = tracked.end()
    tracked.close()
    assert phases(rebuilt(timeline)) == phases(timeline)
    names = [phase["name"] for phase in timeline["phases"]]
    assert names.count("preempted") == sum(map(sum, preemptions))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(("cancelled", "client_disconnected"), ["wait"]), (("rejected", "bad_request"), [])],
)
def test_with_no_engine(tracked, ending, expected):
    tracked.clock.advance(2)
    timeline = tracked.end(*ending)
    assert [phase[0] for phase in phases(timeline)] == expected
    assert phases(rebuilt(timeline)) == phases(timeline)


def test_a_journal_with_no_resume_events_does_not_guess_how_long_a_preemption_lasted(tracked):
    for _ in life(tracked.request, 0, 1, 1):
        tracked.clock.advance(1)
    older = rebuilt(msgspec.to_builtins(tracked.end()), without=["request_resumed"])
    assert [phase[0] for phase in phases(older)] == [
        "queue",
        "prefill",
        "unknown",
        "decode",
        "unknown",
    ]
    assert older["explanation"].endswith("preempted twice, and no event says for how long.")
