"""Runs the periodic work of all parts, on one thread."""

from collections.abc import Callable

from inferpulse.common.clock import Clock, Timer
from inferpulse.common.internal_errors import InternalErrors

TICK_S = 0.25


class Ticker:
    """The work runs off the event loop, in the order that it was added, and must not block."""

    def __init__(self, clock: Clock, errors: InternalErrors) -> None:
        self._clock = clock
        self._errors = errors
        self._each_tick: list[Callable[[float], None]] = []
        self._each_second: list[Callable[[], object]] = []
        self._timer: Timer | None = None
        self._started_at = self._second_at = clock.monotonic()

    @property
    def started(self) -> bool:
        return self._timer is not None

    def uptime(self) -> float:
        return self._clock.monotonic() - self._started_at

    def each_tick(self, *work: Callable[[float], None]) -> None:
        """Each is called with the time."""
        self._each_tick += work

    def each_second(self, *work: Callable[[], object]) -> None:
        self._each_second += work

    def start(self) -> None:
        self._started_at = self._clock.monotonic()
        self._timer = self._clock.repeat(TICK_S, self._tick)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        now = self._clock.monotonic()
        for work in self._each_tick:
            self._run_guarded(work, now)
        if now - self._second_at >= 1:
            for report in self._each_second:
                self._run_guarded(report)
            self._second_at = self._clock.monotonic()

    def _run_guarded(self, work: Callable[..., object], *args: float) -> None:
        try:
            work(*args)
        except Exception as error:
            self._errors.note("tick", error)
