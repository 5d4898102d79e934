"""What counts as progress, and how often the app's own health route is asked."""

import asyncio
import sys

import pytest
from fastapi import Response

from tests.support.frames import ROLE, TOKEN
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

HEALTHY = (200, "accepting", [])
STALLED = (503, "unavailable", ["engine_stalled"])


def hold(node, *script, gate="never"):
    waiting = len(node.app.state.waiting)
    response = node.stream(script=[*script, {"gate": gate}, TOKEN, {"gate": "never"}])
    wait_until(lambda: len(node.app.state.waiting) > waiting)
    return response


@pytest.mark.parametrize("first", [[ROLE], [TOKEN], [ROLE, TOKEN, TOKEN]])
def test_new_streams_that_each_send_something_and_hang_do_not_hide_a_stall(serve, clock, first):
    node = serve(clock=clock, stall_timeout=1)
    for _ in range(5):
        hold(node, *first)
        clock.advance(0.4)
    assert node.health() == (200, "degraded", ["streams_stalled"])


def test_steps_with_nothing_running_do_not_hide_a_stall(serve, clock):
    node = serve(clock=clock)
    response = hold(node, {"hook": "queued"})
    for _ in range(7):
        node.pulse.engine.step(running=0, waiting=1)
        clock.advance(10)
    assert node.health() == STALLED
    response.close()
    wait_until(lambda: node.app.state.stopped)
    clock.advance(3600)
    assert node.health() == STALLED  # the engine's last word was that it had work
    node.pulse.engine.step(running=0, waiting=0)
    clock.advance(1)
    assert node.health() == HEALTHY


def test_calls_that_complete_with_no_step_are_no_stall(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step()
    for number in range(9):
        node.send_raw(str(number), "/v1/embeddings", before=[{"gate": str(number)}], json={})
        node.reached(str(number), "request_admitted")
        clock.advance(10)
        node.open_gate(str(number))
        node.ended(str(number))
    assert not node.events.of("node_unavailable")


def test_another_routes_answers_do_not_hide_the_stall_of_an_engine_with_hooks(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step(running=1)
    hold(node, {"hook": "queued"})
    for _ in range(7):
        node.ended(node.post())
        clock.advance(10)
    assert node.health() == STALLED


def test_a_stall_clears_without_traffic_once_nothing_waits(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step()
    response = hold(node)
    clock.advance(61)
    response.close()
    node.ended(response)
    clock.advance(50)
    assert node.health() == STALLED
    clock.advance(11)
    assert node.health() == HEALTHY


async def cancelled():
    raise asyncio.CancelledError


async def cancels_its_task():
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


def cancelled_on_a_thread():
    raise asyncio.CancelledError


@pytest.mark.parametrize("broken", [cancelled, cancels_its_task, cancelled_on_a_thread, sys.exit])
def test_a_check_fails_and_runs_again_whatever_it_raises(serve, broken):
    node, mended = serve(), []
    node.pulse.add_check("odd", lambda: bool(mended) or broken(), interval=0.02)
    wait_until(lambda: node.health() == (503, "unavailable", ["check_failed"]))
    mended.append(True)
    wait_until(lambda: node.health() == HEALTHY)


class Health:
    """An app whose health route counts its calls, and can be made to fail or to hang."""

    def __init__(self):
        self.calls, self.status, self.hangs = 0, 200, False
        self.app = create_app()
        self.app.get("/health")(self.answer)

    async def answer(self):
        self.calls += 1
        if self.hangs:
            await asyncio.Event().wait()
        return Response(status_code=self.status)


def test_the_apps_route_is_asked_only_when_ours_is(serve):
    health, beats = Health(), []
    node = serve(health.app)
    node.pulse.add_check("timer", lambda: beats.append(True), interval=0.1)
    wait_until(lambda: node.state() and len(beats) > 25)
    assert health.calls == 1
    health.status = 503
    assert node.health() == (503, "unavailable", ["check_failed"])
    assert health.calls == 2


def test_a_supervisor_that_calls_check_health_has_it_asked_too(serve):
    health = Health()
    node = serve(health.app)
    wait_until(lambda: node.pulse.check_health() or health.calls > 1)


def test_it_is_polled_until_it_first_passes(serve):
    health = Health()
    health.status = 503
    node = serve(health.app)
    health.status = 200
    node.events.wait_for("node_accepting_requests")


def test_visible_progress_outweighs_a_slow_probe(serve, clock):
    health = Health()
    node = serve(health.app, clock=clock, app_health_timeout="50ms")
    hold(node, TOKEN, gate="go")
    clock.advance(1)
    node.open_gate("go")
    wait_until(lambda: "never" in node.app.state.waiting)
    clock.advance(0.25)
    health.hangs, calls = True, health.calls
    wait_until(lambda: node.health() == HEALTHY and health.calls > calls + 1)
    assert not node.events.of("node_unavailable")
    clock.advance(5)
    wait_until(lambda: node.health() == (503, "unavailable", ["check_failed"]))


def test_state_lists_every_warning_when_their_events_are_rate_limited(serve):
    node = serve()
    for number in range(25):
        node.pulse.add_check(str(number), lambda: False)
    wait_until(lambda: len(node.state()["node"]["failed_checks"]) == 25)
    assert len(node.state()["node"]["warnings"]) == 25
