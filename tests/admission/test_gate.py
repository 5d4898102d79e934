"""The gate and its policy, on a manual clock and with no server."""

import math
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferpulse.server.admission.gate import Gate
from inferpulse.server.admission.policy import (
    Demand,
    Limits,
    NodeStatus,
    Occupancy,
    find_shortage,
    refusal_for,
)
from inferpulse.server.admission.ticket import RequestDescription
from inferpulse.server.node.peers import Peers
from inferpulse.testing import ManualClock

OPEN = NodeStatus(unavailable=False, draining_from=math.inf)


class Bench:
    """A gate, and the engine and node that it asks."""

    def __init__(self, **limits):
        self.clock, self.status = ManualClock(), OPEN
        self.max_requests = self.usage = self.context_tokens = None
        self.woken, self.load_reports, self.is_paired = [], 0, False
        self.gate = Gate(
            Limits(**limits),
            lambda: self.status,
            self,
            Peers(),
            self.clock.monotonic,
            threading.RLock(),
        )

    def kv_usage(self):
        return self.usage

    def read(self, usage):
        self.usage, self.load_reports = usage, self.load_reports + 1
        self.gate.admit_waiting()
        return self.gate.demand().active

    def enter(self, name=None):
        request = RequestDescription(self.clock.monotonic(), "chat")
        return self.gate.enter(request, lambda: self.woken.append(name))


def states(tickets):
    return [ticket.state for ticket in tickets]


@pytest.mark.parametrize(
    ("status", "limits", "occupancy", "decision"),
    [
        (OPEN, Limits(), Occupancy(Demand(10_000)), None),
        (OPEN, Limits(2), Occupancy(Demand(1), Demand(1)), "max_concurrent"),
        (OPEN, Limits(2), Occupancy(Demand(1), Demand(0, 1)), None),
        # The free slot is for the other worker, whose request came first.
        (OPEN, Limits(2, 5), Occupancy(Demand(1), Demand(0, 1, earlier=1)), "max_concurrent"),
        (OPEN, Limits(None, 0, 0.9), Occupancy(Demand(1), kv_usage=0.9), "max_kv_usage"),
        (OPEN, Limits(None, 0, 0.9), Occupancy(Demand(0), kv_usage=0.99), None),
        (OPEN, Limits(None, 0, 0.9), Occupancy(Demand(1), kv_usage=None), None),
        (NodeStatus(True, math.inf), Limits(), Occupancy(), "unavailable"),
        (NodeStatus(True, 5), Limits(), Occupancy(), "draining"),
        (NodeStatus(False, 5.1), Limits(), Occupancy(), None),
    ],
)
def test_the_policy_decides_on_a_request_received_at_five(status, limits, occupancy, decision):
    shortage = find_shortage(limits, occupancy)
    assert (refusal_for(5, status) or (shortage and shortage.rule)) == decision


def test_the_queue_is_served_in_order_and_a_leaver_frees_its_place():
    bench = Bench(max_concurrent=1, max_queue=2)
    running, first, second, refused = map(bench.enter, "abcd")
    assert states([running, first, second, refused]) == ["admitted", *["waiting"] * 2, "overloaded"]
    assert (first.ahead, second.ahead) == (1, 2)
    bench.gate.leave(first, served=False)
    third = bench.enter("e")
    bench.gate.leave(running, served=True)
    assert (states([second, third]), bench.woken) == (["admitted", "waiting"], ["c"])


def test_retry_after_follows_the_queue_and_the_time_that_served_requests_took():
    bench = Bench(max_concurrent=1, max_queue=9)
    assert bench.gate.retry_after_s() == 1
    for seconds, served in ((3, True), (500, False)):
        ticket = bench.enter()
        bench.clock.advance(seconds)
        bench.gate.leave(ticket, served=served)
    for _ in range(4):
        bench.enter()
    assert bench.gate.retry_after_s() == 12


def test_requests_that_wait_for_kv_room_start_when_it_comes_free():
    bench = Bench(max_queue=1, max_kv_usage=0.9)
    bench.enter()
    bench.usage = 0.95
    waiting = bench.enter("waiting")
    assert (waiting.state, bench.gate.free_slots()) == ("waiting", 0)
    bench.usage = 0.5
    bench.gate.admit_waiting()
    assert (waiting.state, bench.woken) == ("admitted", ["waiting"])


def test_a_backlog_that_waited_for_kv_room_starts_a_few_at_a_time():
    bench = Bench(max_queue=200, max_kv_usage=0.9)
    running = [bench.enter() for _ in range(40)]
    bench.read(0.95)
    for _ in range(200):
        bench.enter()
    assert [bench.read(0.89) for _ in range(3)] == [44] * 3
    bench.clock.advance(60)
    bench.gate.admit_waiting()
    assert bench.gate.demand().active == 44  # no reading has shown those four yet
    bench.gate.leave(running.pop(), served=True)
    assert bench.gate.demand() == Demand(44, 195)
    assert bench.read(0.45) == 66
    bench.clock.advance(1)
    assert bench.read(0.92) == 66


def test_the_engines_own_limit_applies_only_where_it_is_lower():
    for configured, expected in ((None, 3), (2, 2), (8, 3)):
        bench = Bench(max_concurrent=configured)
        bench.max_requests = 3
        assert bench.gate.free_slots() == expected


def test_a_certain_fault_empties_the_queue_and_leaves_what_runs():
    bench = Bench(max_concurrent=1, max_queue=2)
    tickets = [*map(bench.enter, "abc")]
    bench.gate.refuse_waiting("unavailable")
    assert (states(tickets), bench.woken) == (["admitted", *["unavailable"] * 2], ["b", "c"])


@given(st.lists(st.none() | st.integers(0, 20), max_size=60))
def test_no_order_of_arrivals_and_departures_loses_a_slot_or_leaves_one_idle(steps):
    bench, tickets = Bench(max_concurrent=3, max_queue=4), []
    for leaver in steps:
        if leaver is None or not tickets:
            tickets.append(bench.enter())
        else:  # also one that has left already
            bench.gate.leave(tickets[leaver % len(tickets)], served=True)
        active, queued = (states(tickets).count(state) for state in ("admitted", "waiting"))
        assert bench.gate.demand() == Demand(active, queued)
        assert (active <= 3, queued <= 4, active == 3 or not queued) == (True, True, True)
