"""With no collector: one line on stdout for each interval in which something changed."""

import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from inferpulse.common.clock import PeriodicThread
from inferpulse.common.streams import write_or_drop
from inferpulse.companion.export.exporter import Exporter, ExportSources, Fields, Summary
from inferpulse.schema.codes import OUTCOMES


def open_console(sources: ExportSources) -> Exporter | None:
    config = sources.config.export
    has_collector = any(where.protocol for where in sources.destinations.values())
    return ConsoleExporter(sources) if config.console and not has_collector else None


class ConsoleExporter(Exporter):
    def __init__(self, sources: ExportSources) -> None:
        self._summarize = sources.summarize
        self._errors = sources.bus.errors
        self._last: Fields | None = None
        self._lock = threading.Lock()
        self._timer = PeriodicThread(sources.config.export.export_interval, self._flush)
        # On a thread, since stdout may fill up during the write.
        self._last_line: threading.Thread | None = None

    def close(self) -> None:
        self._timer.cancel()
        thread = threading.Thread(target=self._flush, name="inferpulse-console", daemon=True)
        with suppress(RuntimeError):  # no thread can be started once the interpreter is exiting
            thread.start()
            self._last_line = thread

    def join(self, timeout: float) -> None:
        if self._last_line is not None:
            self._last_line.join(timeout)

    def _flush(self) -> None:
        try:
            self._print_if_changed()
        except Exception as error:
            self._errors.note("console", error)

    def _print_if_changed(self) -> None:
        counts, readings = self._summarize()
        fields = {k: v for k, v in (*counts.items(), *readings.items()) if v is not None}
        pairs = " ".join(
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in fields.items()
        )
        line = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} inferpulse {pairs}\n"
        with self._lock:
            if counts and counts != self._last and write_or_drop(sys.stdout, line):
                self._last = counts


def summarize_node(state: Mapping[str, Any], output_tokens: int) -> Summary:
    counts: dict[str, object] = {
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
    return Summary(counts, {**readings, **gpu_fields(state)})


def gpu_fields(state: Mapping[str, Any]) -> Fields:
    shares = [
        d["utilization_ratio"] for d in state["devices"] if d["utilization_ratio"] is not None
    ]
    return {"gpu_busy": sum(shares) / len(shares) if shares else None}
