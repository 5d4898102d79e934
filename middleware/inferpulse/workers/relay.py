"""Hands one worker's events to another, which has a reader for them."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from inferpulse.events.bus import Bus
from inferpulse.events.clock import call_on
from inferpulse.events.event import Event
from inferpulse.events.subscription import Subscription
from inferpulse.node.engine import EngineState
from inferpulse.workers.rpc import Follow, PeerConnection

_NODE_WIDE_KINDS = ("degraded_operation_entered", "degraded_operation_exited")
# Each worker's event names its own requests, so none is a duplicate.
_PER_WORKER_KINDS = ("out_of_memory_condition",)


class EventBatch(msgspec.Struct):
    events: list[Event]
    lost: int = 0
    # First batch only: some requested events were too old to replay.
    expired: bool = False
    # The worker stops cleanly, and nothing is missing.
    last: bool = False


class EventSource:
    def __init__(self, bus: Bus, engine: EngineState, is_reporter: Callable[[], bool]) -> None:
        self._bus = bus
        self._engine = engine
        self._is_reporter = is_reporter
        self._open: set[Subscription] = set()

    def close(self) -> None:
        for subscription in self._open:
            subscription.close()

    async def serve(self, connection: PeerConnection, follow: Follow) -> None:
        bus, loop, ready = self._bus, asyncio.get_running_loop(), asyncio.Event()
        if follow.instance != bus.instance:
            return

        def wanted(event: Event) -> bool:
            if event.kind == "node_stopped":  # sent only by the worker that serves the stream
                return follow.is_host and follow.only.accepts(event)
            return follow.only.accepts(event) and (
                self._is_reporter() or not self._is_duplicate(event)
            )

        subscription = Subscription(
            "worker_relay", partial(call_on, loop, ready.set), wanted, internal=True
        )
        past, expired = bus.subscribe(subscription, follow.after)
        self._open.add(subscription)
        hung_up = asyncio.create_task(connection.closed_by_peer())
        hung_up.add_done_callback(lambda _: subscription.close())
        try:
            await connection.send(EventBatch(list(filter(wanted, past)), expired=expired))
            del past
            closed, reported_lost = False, 0
            while not closed:
                await ready.wait()
                ready.clear()
                closed = subscription.closed
                while events := subscription.take():
                    lost, reported_lost = subscription.lost - reported_lost, subscription.lost
                    await connection.send(EventBatch(events, lost))
            await connection.send(EventBatch([], subscription.lost - reported_lost, last=True))
        finally:
            self._open.discard(subscription)
            hung_up.cancel()
            subscription.close()

    def _is_duplicate(self, event: Event) -> bool:
        """Every worker publishes it for its own subscribers, and a reader wants it once."""
        if event.request_id is not None or event.kind in _PER_WORKER_KINDS:
            return False
        from_one_engine = self._engine.shared and event.source == "engine"
        return from_one_engine or event.family == "node" or event.kind in _NODE_WIDE_KINDS
