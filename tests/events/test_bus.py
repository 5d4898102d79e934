import asyncio
import queue
import threading

import pytest

import inferpulse
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.companion.events import bus as bus_module
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.bus_monitor import BusMonitor
from inferpulse.companion.events.subscription import QUEUE_LIMIT, Subscription
from inferpulse.schema.kinds.diagnostic import WarningCleared, WarningRaised
from inferpulse.schema.kinds.generation import GenerationCompleted, GenerationProgress
from inferpulse.schema.kinds.kv_cache import CacheReset
from tests.support.waiting import wait_until


@pytest.fixture
def bus(clock):
    return Bus(clock, InternalErrors(strict=True), threading.RLock(), "0000beef")


def stuck_reader(bus, **options):
    subscription = Subscription("stuck", lambda: None, limit=8, **options)
    bus.subscribe(subscription)
    return subscription


def test_progress_cannot_crowd_out_state_nor_state_an_ending(bus):
    reader = stuck_reader(bus)
    for payload in (GenerationProgress(), CacheReset(), GenerationCompleted()):
        for _ in range(20):
            bus.publish(payload, "engine")
    assert [event.kind for event in reader.take()] == (
        ["generation_progress"] * 4 + ["cache_reset"] * 2 + ["generation_completed"] * 2
    )
    assert reader.take_losses() == {"progress": 16, "state": 18, "terminal": 18}


def test_a_full_queue_still_takes_a_clearing_event_and_the_report_of_its_losses(bus):
    reader = stuck_reader(bus)
    for _ in range(9):
        bus.publish(GenerationCompleted(), "engine")
    bus.publish(WarningCleared("disk"), "node")
    BusMonitor(bus, lambda: 0).report()
    *_, cleared, told = reader.take()
    assert cleared.kind == "warning_cleared"
    assert told.data == {"dropped": {"stuck": {"terminal": 2}}}


def test_diagnostics_are_rate_limited_and_counted_but_clearing_is_not(bus, clock):
    raised = [bus.publish(WarningRaised("k"), "node") for _ in range(50)]
    cleared = [bus.publish(WarningCleared("k"), "node") for _ in range(50)]
    assert (sum(map(bool, raised)), sum(map(bool, cleared))) == (20, 50)
    assert bus.take_losses().dropped == {"rate_limit": {"diagnostic": 30}}
    clock.advance(1)
    assert bus.publish(WarningRaised("k"), "node")


def test_replay_is_in_order_survives_a_flood_of_progress_and_admits_a_gap(bus):
    first = bus.publish(CacheReset(), "engine")
    for _ in range(5000):
        bus.publish(GenerationProgress(), "engine")
    events, expired = bus.replay()
    assert (events[0], expired) == (first, False)
    assert [event.seq for event in events] == sorted(event.seq for event in events)
    for _ in range(bus_module.REPLAY_EVENTS):
        bus.publish(CacheReset(), "engine")
    assert bus.replay()[1]
    assert not bus.replay(bus.seq - 10)[1]


def test_strict_mode_checks_an_event_against_its_declaration(bus):
    with pytest.raises(ValueError, match="not declared to come from wire"):
        bus.publish(CacheReset(), "wire")
    with pytest.raises(ValueError, match="Invalid enum value"):
        bus.publish(GenerationCompleted(finish_reason="bored"), "engine")


def test_an_event_that_state_cannot_take_is_reported_and_harms_nothing(serve, clock):
    node = serve(clock=clock, strict=False, expect_errors=True)
    node.pulse.emit("cache_eviction", blocks=-1)
    clock.advance(1)
    (error,) = node.events.of("reducer_error")
    assert error.data == {"events": 1, "event_kind": "cache_eviction", "error_type": "ValueError"}
    assert node.ended(node.post())["outcome"] == "completed"


def test_a_subscriber_hears_its_kinds_in_order_off_the_emitters_thread_until_it_stops():
    pulse, heard = inferpulse.Pulse(), queue.Queue()
    stop = pulse.subscribe(lambda e: heard.put((e.data["n"], threading.get_ident())), "custom.a")
    for number in range(3):
        pulse.emit("custom.b", n=-1)
        pulse.emit("custom.a", n=number)
    numbers, threads = zip(*(heard.get(timeout=10) for _ in range(3)), strict=True)
    assert numbers == (0, 1, 2)
    assert threading.get_ident() not in threads
    stop()
    pulse.subscribe(lambda event: heard.put("the next one"))
    pulse.emit("custom.a", n=3)
    assert heard.get(timeout=10) == "the next one"
    assert heard.empty()


def test_an_async_subscriber_runs_on_the_servers_loop(serve):
    node, loops = serve(), queue.Queue()

    async def listen(event):
        loops.put(asyncio.get_running_loop())

    node.pulse.subscribe(listen, kinds=["request_completed"])
    node.post()
    assert loops.get(timeout=10) is node.pulse._get_runtime().loop


def test_a_stuck_subscriber_loses_events_is_told_and_costs_no_outcome(serve, clock):
    node, release, heard = serve(clock=clock), threading.Event(), []

    def slow(event):
        release.wait()
        heard.append(event)

    node.pulse.subscribe(slow)
    for _ in range(2 * QUEUE_LIMIT):
        node.pulse.emit("custom.noise")
    node.ended(node.post())
    clock.advance(1)
    assert node.events.of("subscriber_lagging", subscribers=["slow#1"])
    assert node.state()["totals"]["completed"] == 1
    release.set()
    (told,) = wait_until(lambda: [e for e in heard if e.kind == "events_dropped_by_class"])
    lost = told.data["dropped"]["slow#1"]["state"]
    assert lost >= QUEUE_LIMIT
    assert node.metric("inferpulse_events_dropped_total", **{"class": "state"}) == lost


def test_subscribers_are_bounded_and_their_kinds_checked():
    pulse = inferpulse.Pulse()
    with pytest.raises(ValueError, match="Did you mean request_failed"):
        pulse.subscribe(print, kinds=["request_faild"])
    for _ in range(32):
        pulse.subscribe(print)
    with pytest.raises(ValueError, match="32 subscribers"):
        pulse.subscribe(print)
