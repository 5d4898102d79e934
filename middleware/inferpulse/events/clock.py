"""All time comes from a `Clock`, so that tests can supply one that moves by hand."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol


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
        return _Repeater(interval, method)


class _Repeater:
    def __init__(self, interval: float, method: Callable[[], None]) -> None:
        self._interval = interval
        self._method = weakref.WeakMethod(method)
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, name="inferpulse-tick", daemon=True).start()

    def _run(self) -> None:
        while not self._cancelled.wait(self._interval) and (method := self._method()):
            method()
            del method

    def cancel(self) -> None:
        self._cancelled.set()
