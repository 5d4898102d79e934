"""With no collector: one line on stdout for each interval in which something changed."""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from inferpulse.events.codes import OUTCOMES

Fields = Mapping[str, object]


class Console:
    def __init__(self, describe: Callable[[], tuple[Fields, Fields]]) -> None:
        """`describe` gives the fields whose change is news, then those that only come along."""
        self._describe = describe
        self._last: Fields | None = None
        self._lock = threading.Lock()

    def flush(self) -> None:
        news, readings = self._describe()
        with self._lock:
            if not news or news == self._last:
                return
            self._last = news
        fields = {k: v for k, v in (*news.items(), *readings.items()) if v is not None}
        pairs = " ".join(
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in fields.items()
        )
        with suppress(OSError, ValueError, AttributeError):  # stdout is closed, or there is none
            sys.stdout.write(
                f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} inferpulse {pairs}\n"
            )
            sys.stdout.flush()


def serving_fields(state: Mapping[str, Any], output_tokens: int) -> tuple[Fields, Fields]:
    news: dict[str, object] = {
        "status": state["node"]["status"],
        "reasons": ",".join(state["node"]["reasons"]) or None,
        "in_flight": state["in_flight"],
        **{outcome: state["totals"][outcome] or None for outcome in map(str, OUTCOMES)},
        "output_tokens": output_tokens or None,
    }
    readings: dict[str, object] = {
        "headroom": state["capacity"]["headroom"],
        "kv_usage": state["cache"]["usage_ratio"],
    }
    return news, {**readings, **gpu_fields(state)}


def gpu_fields(state: Mapping[str, Any]) -> Fields:
    shares = [
        d["utilization_ratio"] for d in state["devices"] if d["utilization_ratio"] is not None
    ]
    return {"gpu_busy": sum(shares) / len(shares) if shares else None}
