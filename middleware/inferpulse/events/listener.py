"""Runs a user's callback on a thread of its own, so that it can never hold up an emitter."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable

from inferpulse.events.bus import Bus
from inferpulse.events.event import Event
from inferpulse.events.subscription import Filter, Subscription


class Listener:
    def __init__(
        self,
        bus: Bus,
        name: str,
        callback: Callable[[Event], object],
        only: Filter,
        serving_loop: Callable[[], asyncio.AbstractEventLoop | None],
    ) -> None:
        self._errors = bus.errors
        self._callback = callback
        self._serving_loop = serving_loop
        self._ready = threading.Event()
        self._thread: threading.Thread | None = None
        self._cancelled = False
        self.subscription = Subscription(name, self._wake, only.accepts)
        bus.subscribe(self.subscription)

    def cancel(self) -> None:
        self._cancelled = True
        self.subscription.close()

    def finish(self, timeout: float) -> None:
        """Deliver what is queued, for at most `timeout`, and end."""
        self.subscription.close()
        if self._thread is not None:
            self._thread.join(timeout)

    def _wake(self) -> None:
        self._ready.set()
        if self._thread is None and not self.subscription.closed:
            thread = threading.Thread(target=self._run, name="inferpulse-subscriber", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                self._errors.note("subscriber", error)
            else:
                self._thread = thread

    def _run(self) -> None:
        while True:
            self._ready.wait()
            self._ready.clear()
            closed = self.subscription.closed
            while events := self.subscription.take():
                for event in events:
                    if not self._cancelled:
                        self._deliver(event)
            if closed:
                return

    def _deliver(self, event: Event) -> None:
        try:
            result = self._callback(event)
            if inspect.isawaitable(result):
                loop = self._serving_loop()
                if loop is not None and loop.is_running():
                    asyncio.run_coroutine_threadsafe(_await(result), loop).result()
                else:
                    asyncio.run(_await(result))
        except Exception as error:
            self._errors.note("subscriber", error)


async def _await(result: Awaitable[object]) -> None:
    await result
