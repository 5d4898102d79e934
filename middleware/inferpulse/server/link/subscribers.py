"""Runs each of the user's callbacks on a thread of its own, so that it holds up nothing.

A subscriber's queue is in the companion, which sends the next events once the last have been
delivered.
"""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.event import Event, Filter
from inferpulse.schema.facts import Subscribed
from inferpulse.schema.messages import Delivered, Events
from inferpulse.server.link.link import Link

Callback = Callable[[Event], object]


class _Subscriber:
    def __init__(self, callback: Callback, only: Filter) -> None:
        self.callback = callback
        self.only = only
        # `None` ends its thread.
        self.batches: queue.SimpleQueue[list[Event] | None] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self.is_cancelled = False


class Subscribers:
    def __init__(self, link: Link, clock: Clock, errors: InternalErrors) -> None:
        # Async callbacks run there, while it runs.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._link = link
        self._clock = clock
        self._errors = errors
        self._by_name: dict[str, _Subscriber] = {}
        link.handle(Events, self._on_events)

    def run_on(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def add(self, name: str, callback: Callback, only: Filter) -> None:
        self._by_name[name] = _Subscriber(callback, only)
        self._link.record(Subscribed(self._clock.monotonic(), name, only))

    def remove(self, name: str) -> None:
        if (subscriber := self._by_name.pop(name, None)) is not None:
            subscriber.is_cancelled = True
            subscriber.batches.put(None)
            self._link.record(Subscribed(self._clock.monotonic(), name, None))

    def restate(self) -> None:
        for name, subscriber in list(self._by_name.items()):
            self._link.record(Subscribed(self._clock.monotonic(), name, subscriber.only))

    def finish(self, timeout: float) -> None:
        """Delivers what has arrived, for at most `timeout`."""
        deadline, subscribers = time.monotonic() + timeout, list(self._by_name.values())
        for subscriber in subscribers:
            subscriber.batches.put(None)
        for subscriber in subscribers:
            if subscriber.thread is not None:
                subscriber.thread.join(max(deadline - time.monotonic(), 0))

    def _on_events(self, message: Events) -> None:
        if (subscriber := self._by_name.get(message.name)) is None:
            return
        subscriber.batches.put(message.events)
        if subscriber.thread is None:
            arguments = message.name, subscriber
            thread = threading.Thread(None, self._run, "inferpulse-subscriber", arguments)
            thread.daemon = True
            thread.start()
            subscriber.thread = thread

    def _run(self, name: str, subscriber: _Subscriber) -> None:
        while (events := subscriber.batches.get()) is not None:
            for event in events:
                if not subscriber.is_cancelled:
                    self._deliver(subscriber.callback, event)
            self._link.tell(Delivered(name))

    def _deliver(self, callback: Callback, event: Event) -> None:
        try:
            result = callback(event)
            if inspect.isawaitable(result):
                if self._loop is not None and self._loop.is_running():
                    asyncio.run_coroutine_threadsafe(_await(result), self._loop).result()
                else:
                    asyncio.run(_await(result))
        except Exception as error:
            self._errors.note("subscriber", error)


async def _await(result: Awaitable[object]) -> None:
    await result
