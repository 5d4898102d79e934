"""`capacity.load`: the recent traffic over the most that would stay on target.

Now and then a process of low priority replays the last minutes of history. In between, the
load follows the rate of arrivals.
"""

import itertools
import math
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Reversible
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from inferpulse.common.processes import child_environment
from inferpulse.companion.analysis.requests.targets import CALLERS_OWN
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.schema.runs import LEAST_REQUESTS, Forecast
from inferpulse.schema.status import RequestTotals

# The app's, since a replay runs the server's admission code, which the companion never imports.
_REPLAYING_MODULE = "inferpulse_app.planning.forecast"
# A replay covers the first of these that has the wanted number of requests, or else the last.
WINDOWS_S = (120, 300, 900)
WANTED_REQUESTS = 200
# After a replay comes a rest of so many times its CPU time: less if there is much more to go by.
REST_FACTOR, SHORT_REST_FACTOR, LEAST_REST_S = 50, 10, 10.0
_GROWN = 1.5
_FAILURE_COST_S = 6.0


class _Replayed(NamedTuple):
    forecast: Forecast
    window_s: int
    # The most arrivals that the window had in `width_s`. Later peaks are set against this one.
    width_s: int
    peak: int


class LoadWatch:
    """`tick` is for one thread. The rest is safe on any."""

    def __init__(
        self,
        bus: Bus,
        node: NodeIdentity,
        history_folder: Callable[[], Path],
        before_replay: Callable[[], object],
        on_advice: Callable[[float, float, str], None],
    ) -> None:
        """`before_replay` blocks until history is up to date."""
        self.load: float | None = None
        self._bus, self._node, self._history_folder = bus, node, history_folder
        self._before_replay, self._on_advice = before_replay, on_advice
        # The requests so far, at each second.
        self._arrived: deque[int] = deque(maxlen=WINDOWS_S[-1] + 1)
        self._last: _Replayed | None = None
        self._replayed_requests = 0
        self._ended_at, self._cpu_s = -math.inf, 0.0
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._is_stopped = False

    def tick(self, totals: RequestTotals, *, has_targets: bool, wants_advice: bool) -> None:
        """Once a second, if the engine's steps are known."""
        mistakes = sum(n for (_, reason), n in totals.ended.items() if reason in CALLERS_OWN)
        self._arrived.append(totals.received - mistakes)
        self.load = self._follow_arrivals() if has_targets else None
        window = next((s for s in WINDOWS_S if self._count(s) >= WANTED_REQUESTS), WINDOWS_S[-1])
        is_wanted = has_targets or wants_advice
        if is_wanted and self._count(window) >= LEAST_REQUESTS and self._is_due(window):
            self._replayed_requests = self._arrived[-1]
            arguments = window, self._arrived.copy()
            self._thread = threading.Thread(None, self._replay, "inferpulse-load", arguments)
            self._thread.daemon = True
            self._thread.start()

    def describe(self) -> dict[str, Any] | None:
        """`forecast` in `/pulse/state`."""
        return None if self._last is None else msgspec.structs.asdict(self._last.forecast)

    def stop(self) -> None:
        self._is_stopped = True
        if (child := self._child) is not None:
            child.kill()

    def _follow_arrivals(self) -> float | None:
        last = self._last
        recent_s = (last.window_s if last else WINDOWS_S[0]) // 2
        if not self._count(recent_s):
            return 0.0
        if last is None or last.forecast.load is None:
            return None
        peak = _count_peak(self._arrived, recent_s, last.width_s)
        return round(last.forecast.load * peak / max(last.peak, 1), 3)

    def _is_due(self, window: int) -> bool:
        if self._arrived[-1] <= self._replayed_requests or (
            self._thread and self._thread.is_alive()
        ):
            return False
        has_grown = (
            self._last is None or self._count(window) > _GROWN * self._last.forecast.requests
        )
        factor = SHORT_REST_FACTOR if has_grown else REST_FACTOR
        rested_s = self._bus.clock.monotonic() - self._ended_at
        return rested_s >= max(factor * self._cpu_s, LEAST_REST_S)

    def _count(self, seconds: int) -> int:
        return self._arrived[-1] - self._arrived[max(len(self._arrived) - 1 - seconds, 0)]

    def _replay(self, window: int, arrived: deque[int]) -> None:
        now = self._bus.now()
        try:
            self._before_replay()
            arguments = self._history_folder(), self._node.id, now - window, now
            forecast, self._cpu_s = self._run_child(list(map(str, arguments)))
            # Traffic that has only just begun has not filled a longer time.
            width = max(min(window // 6, int(forecast.until - forecast.since)), 1)
            self._last = _Replayed(forecast, window, width, _count_peak(arrived, window, width))
            if forecast.advice is not None:
                self._on_advice(forecast.since, forecast.until, forecast.advice)
        except Exception as error:
            self._last, self._cpu_s = None, _FAILURE_COST_S
            if not self._is_stopped:
                self._bus.errors.note("forecast", error)
        self._ended_at = self._bus.clock.monotonic()

    def _run_child(self, arguments: list[str]) -> tuple[Forecast, float]:
        """With its CPU time. It ends when its input is closed, so it does not outlive us."""
        command = [sys.executable, "-P", "-m", _REPLAYING_MODULE, *arguments]
        pipe, environment = subprocess.PIPE, child_environment()
        # In a group of its own, so that the server's signals are not for it.
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, process_group=0
        ) as self._child:
            assert self._child.stdout is not None
            output = self._child.stdout.readline()
        return msgspec.json.decode(output, type=tuple[Forecast, float])


def _count_peak(arrived: Reversible[int], seconds: int, width: int) -> int:
    """The most arrivals in `width` seconds, within the last `seconds`."""
    counts = list(itertools.islice(reversed(arrived), seconds + 1))
    width = min(width, len(counts) - 1)
    return max(new - old for new, old in zip(counts, counts[width:], strict=False))
