"""All time comes from a `Clock`, so that tests can supply one that moves by hand."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol


def on_event_loop() -> bool:
    """Whether this thread is running an asyncio loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread. It is dropped if the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The system's clocks and timers."""

    def __init__(self) -> None:
        # Plain attributes: these are read once per chunk, and a method would add a frame.
        self.monotonic: Callable[[], float] = time.monotonic
        self.unix: Callable[[], float] = time.time

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` once, on the running event loop."""
        return asyncio.get_running_loop().call_later(delay, callback)

    def repeat(self, interval: float, method: Callable[[], None]) -> Timer:
        """Run a bound method every `interval`, off the event loop, while its object lives."""
        return PeriodicThread(interval, method)


class PeriodicThread:
    def __init__(
        self, interval: float, method: Callable[[], None], *, at_once: bool = False
    ) -> None:
        self._interval = interval
        self._wait = 0.0 if at_once else interval
        self._method = weakref.WeakMethod(method)
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, name="inferpulse-tick", daemon=True).start()

    def _run(self) -> None:
        while not self._cancelled.wait(self._wait) and (method := self._method()):
            self._wait = self._interval
            method()
            del method

    def cancel(self) -> None:
        self._cancelled.set()
