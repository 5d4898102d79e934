"""A step of the wall clock moves nothing that began before it."""

import pytest

from inferpulse.training import Job
from tests.support.frames import ANSWER, TOKEN
from tests.support.waiting import wait_until

TWO_DAYS = 2 * 24 * 3600


def step_back(clock):
    unix = clock.unix
    clock.unix = lambda: unix() - TWO_DAYS
    clock.advance(3)


def test_a_requests_timeline_and_spans_keep_their_times(collector, serve, clock):
    node, began = serve(clock=clock, export=collector.export()), clock.unix()
    response = node.stream(script=[TOKEN, {"gate": "go"}, *ANSWER])
    wait_until(lambda: node.app.state.waiting)
    step_back(clock)
    node.open_gate("go")
    timeline = node.ended(response)
    assert timeline["received_at"] == timeline["events"][0]["time"] == began
    assert timeline["events"][-1]["time"] == began + 3
    span = collector.trace_of(response)["request"]
    assert span.raw.start_time_unix_nano / 1e9 == pytest.approx(began, rel=0, abs=0.001)
    assert span.seconds == pytest.approx(3, abs=0.001)
    assert node.ended(node.post())["received_at"] == began + 3 - TWO_DAYS


def test_a_training_span_does_not_end_before_it_began(collector, clock, monkeypatch):
    monkeypatch.setenv("INFERPULSE_ENDPOINT", collector.endpoint)
    with Job(clock=clock) as job, job.training_loop():
        step_back(clock)
    (span,) = (span for span in collector.spans() if span.name == "training_loop")
    assert span.seconds == pytest.approx(3, abs=0.001)
