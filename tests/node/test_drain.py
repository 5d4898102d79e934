"""A drain on a manual clock, with no server."""

import asyncio

import pytest

from inferpulse import Config, Pulse
from inferpulse.server.admission.ticket import RequestDescription
from inferpulse.server.node.drain import ABANDON_AFTER_S
from inferpulse.server.node.traffic import StreamActivity
from tests.support.inside import server_of


class Open:
    """A request that ends only when the test says so."""

    def __init__(self, node):
        self.cuts = []
        node.add_request(self)

    def poll_activity(self):
        return StreamActivity.UNKNOWN

    def cut_off(self, reason):
        self.cuts.append(reason)


@pytest.fixture
def node(clock):
    runtime = server_of(Pulse(Config(strict=True, drain_notice=5), clock=clock))
    runtime.start()
    runtime.open_node(prefers_process=False)
    runtime.availability.set("starting", False)
    yield runtime.node
    assert not runtime.errors.counts


def refusal(node, clock):
    ticket = node.gate.enter(RequestDescription(clock.monotonic(), "chat"), lambda: None)
    state = ticket.state
    node.gate.leave(ticket, served=False)
    return None if state == "admitted" else state


async def is_over(waiting):
    for _ in range(5):  # the wake-up takes a few turns of the loop
        await asyncio.sleep(0)
    return waiting.done()


def test_it_fails_readiness_at_once_and_refuses_after_the_notice(node, clock):
    node.drain.begin()
    clock.advance(4.9)
    assert (node.health.status, refusal(node, clock)) == ("draining", None)
    clock.advance(0.1)
    assert refusal(node, clock) == "draining"
    assert node.drain.resume()
    assert (node.health.status, refusal(node, clock)) == ("accepting", None)


def test_the_timeout_counts_from_the_notices_end_and_cuts_each_request_once(node, clock):
    request = Open(node)
    node.drain.begin(10)
    clock.advance(14.75)
    assert request.cuts == []
    clock.advance(30)
    assert request.cuts == ["drain_timeout"]


def test_a_second_call_can_shorten_it_but_not_lengthen_it(node, clock):
    for timeout, cut_at in ((None, float("inf")), (20, 25), (60, 25), (None, 25), (1, 6)):
        node.drain.begin(timeout)
        assert node.drain.deadlines == (5, cut_at)


def test_one_that_a_signal_began_cannot_be_resumed(node):
    node.drain.begin(final=True)
    assert not node.drain.resume()
    assert node.health.status == "draining"


def test_a_retiring_worker_refuses_nothing_and_still_has_a_deadline(node, clock):
    request = Open(node)
    node.drain.retire(10)
    clock.advance(15)
    assert (node.health.status, refusal(node, clock)) == ("accepting", None)
    assert request.cuts == ["drain_timeout"]


def test_waiting_ends_with_the_last_request_but_not_before_the_notice(node, clock):
    async def scenario():
        node.drain.begin()
        waiting = asyncio.create_task(node.drain.wait())
        clock.advance(4)
        assert not await is_over(waiting)
        request = Open(node)
        clock.advance(600)
        assert not await is_over(waiting)
        node.remove_request(request)
        assert await is_over(waiting)

    asyncio.run(scenario())


def test_waiting_gives_up_on_a_request_that_ignores_being_cut(node, clock):
    async def scenario():
        Open(node)
        node.drain.begin(0)
        waiting = asyncio.create_task(node.drain.wait())
        clock.advance(5)
        assert not await is_over(waiting)
        clock.advance(ABANDON_AFTER_S)
        assert await is_over(waiting)

    asyncio.run(scenario())
