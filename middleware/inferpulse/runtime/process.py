"""The life of one process's parts: starting, serving or training, and the last flush."""

import asyncio
import atexit
import math
import os
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from inferpulse.config import Config, unknown_variables
from inferpulse.devices.diagnosis import Diagnosis
from inferpulse.engines.engine import EngineParts
from inferpulse.events.clock import Clock
from inferpulse.events.kinds.node import NodeStarting
from inferpulse.export.console import summarize_node
from inferpulse.export.exporter import ExportSources, Summary
from inferpulse.export.metrics.series import Series
from inferpulse.node import work
from inferpulse.node.admission import wake_on_engine_news
from inferpulse.runtime.common import CommonParts
from inferpulse.runtime.several_workers import build_several_workers
from inferpulse.runtime.single_worker import NodeParts, build_single_worker
from inferpulse.version import __version__

FAILED_START_WAIT_S = 2.0
LOG_FLUSH_S = 0.5
# However little time is left: a run that history has not closed is taken for a crash.
HISTORY_CLOSE_S = 1.0
RECOVERY_WAIT_S = 10.0


class Runtime(CommonParts):
    """Building one opens nothing. The parts that depend on the other workers are built by
    `build_node`, since only a running server can say whether there are any."""

    def __init__(self, config: Config, clock: Clock) -> None:
        super().__init__(config, clock, self._describe_for_incident, self._has_peers)
        self.pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.node_parts: NodeParts | None = None
        self.engine_parts = EngineParts(
            self.bus,
            self.notices,
            self.engine,
            self.requests,
            self.attribution,
            self.failures,
            config.engine_hooks,
            lambda: self.node_parts is not None and self.node_parts.node.drain.stopping,
            self._record_failed_start,
        )
        # For a server that sends no lifespan. By weak reference, so that this can be freed.
        self._at_exit = partial(_flush_at_exit, weakref.ref(self))

    def start(self) -> None:
        """The server is starting."""
        if not self.ticker.started:
            if self.history is not None:
                self.history.start()
            self.bus.publish(NodeStarting(__version__), "node")
            self._start_background()

    def build_node(self, supervisor_pid: int | None, ordinal: int) -> NodeParts:
        """Call once. With a supervisor, it blocks while this process joins the other workers."""
        parts = None
        if supervisor_pid is not None:
            with self.errors.guard("start_up"):
                parts = self._join_workers(supervisor_pid, ordinal)
        self.node_parts = parts = parts or build_single_worker(self)
        if self.history is not None:
            self.history.begin_writing()
        self.availability.on_change(parts.node.health_changed)
        wake_on_engine_news(parts.node.gate, self.engine, self.bus)
        self.ticker.each_tick(parts.node.tick)
        self.ticker.each_second(parts.node.report_capacity, partial(self._note_output, parts))
        if parts.node.gate.adaptive is not None:
            self.ticker.each_tick(lambda now: self._warn_of_lost_signal(parts))
        return parts

    def serve_on(self, loop: asyncio.AbstractEventLoop) -> None:
        """Async subscribers run there."""
        self.loop = loop
        self.loop_watch.start()

    def open_exporters(self, parts: NodeParts) -> None:
        """Once the app has started. Blocks."""

        def summarize() -> Summary:
            if not self.hardware.reporting:
                return Summary({}, {})
            return summarize_node(msgspec.to_builtins(self.snapshot()), parts.output_tokens().ended)

        self._open_exporters(parts.exported_series, summarize, serving=True)

    def load_incidents(self) -> None:
        """Those of earlier runs, once history has recorded any unclean stop. Blocks."""
        if self.history is not None:
            self.history.output.recovered.wait(RECOVERY_WAIT_S)
        self.incidents.load_previous(self.history.output.unclean_stops if self.history else ())

    def start_job(
        self, collect: Callable[[], list[Series]], summarize: Callable[[], Summary]
    ) -> None:
        """In place of `start`, for a process that serves nothing."""
        metrics = build_single_worker(self).metrics
        self._start_background()
        self.watch_hardware()
        self._open_exporters(
            lambda: [*collect(), *metrics.collect_process()], summarize, serving=False
        )

    def watch_hardware(self) -> None:
        self.hardware.start(self.engine.devices, self.failures.process_killed)

    def snapshot(self) -> dict[str, Any]:
        """What `/pulse/state` serves for this process."""
        return self._node_parts_or_idle().view.snapshot()

    def stop_serving(self) -> None:
        node = self._node_parts_or_idle().node
        if remaining := work.summarize(node.drain.remaining_work()):
            message = f"stopping with work undone: {', '.join(remaining)}"
            self.notices.warn("work_undone", message, "node")
        for record in self.requests.in_flight():
            if record.abandoned:
                self.requests.end_now(record)
        node.stop()
        self.stop_background()

    def stop_background(self) -> None:
        self.hardware.stop()
        self.handles.close()
        self.loop_watch.stop()
        self.ticker.stop()

    def flush(self, timeout: float) -> None:
        """Blocks until what must outlive the process is written, for at most `timeout`."""
        deadline = time.monotonic() + timeout
        atexit.unregister(self._at_exit)
        self.incidents.update()
        self._close_outputs(timeout)
        self.incidents.flush(max(deadline - time.monotonic(), 0))
        self.log.flush(min(max(deadline - time.monotonic(), 0), LOG_FLUSH_S))

    def _join_workers(self, supervisor_pid: int, ordinal: int) -> NodeParts | None:
        try:
            return build_several_workers(self, supervisor_pid, ordinal)
        except OSError as error:
            message = f"this worker cannot join the others, and is a node of its own: {error}"
            self.notices.warn("workers", message, "node")
            return None

    def _has_peers(self) -> bool:
        return self.node_parts is not None and self.node_parts.peer_server is not None

    def _node_parts_or_idle(self) -> NodeParts:
        """A process that has not begun to serve is a node with no requests and no peers."""
        return self.node_parts or build_single_worker(self)

    def _start_background(self) -> None:
        for name, message in unknown_variables().items():
            self.notices.warn(f"unknown_setting:{name[:64]}", message, "node")
        if self.journal is not None:
            self.journal.start()
        atexit.register(self._at_exit)
        self.ticker.start()

    def _open_exporters(
        self,
        collect: Callable[[], list[Series]],
        summarize: Callable[[], Summary],
        *,
        serving: bool,
    ) -> None:
        sources = ExportSources(
            self.config,
            self.bus,
            self.exporter_health,
            self.requests,
            self.attribution,
            self.request_metrics,
            self.step_windows,
            collect,
            summarize,
            serving,
        )
        self.exporters.open(sources)

    def _close_outputs(self, timeout: float) -> None:
        deadline = time.monotonic() + min(timeout, self.config.export.export_timeout)
        if self.journal is not None:
            self.journal.close()
        if self.history is not None:
            self.history.close()
        self.exporters.close(deadline)
        if self.history is not None:
            self.history.join(max(deadline - time.monotonic(), HISTORY_CLOSE_S))
        if self.journal is not None:
            self.journal.join(max(deadline - time.monotonic(), 0))

    def _warn_of_lost_signal(self, parts: NodeParts) -> None:
        if (adaptive := parts.node.gate.adaptive) is not None and adaptive.signal.source == "lost":
            message = "adaptive admission has no signal, so it lets every request in"
            self.notices.warn("admission_signal", message, "node")
        else:
            self.notices.clear("admission_signal", "node")

    def _note_output(self, parts: NodeParts) -> None:
        if self.hardware.reporting and self.hardware.gpus.devices:
            ended, running, uncounted = parts.output_tokens()
            self.hardware.note_output(ended + running, uncounted)

    def _describe_for_incident(self) -> dict[str, Any]:
        state = self.snapshot()
        del state["incidents"]
        return {"state": state, "device_history": self.hardware.history()}

    def _record_failed_start(self, diagnosis: Diagnosis) -> None:
        self.hardware.host.read_pressure()
        self.watch_hardware()
        self.hardware.gpus.first_round.wait(FAILED_START_WAIT_S)
        self.failures.startup_failed(diagnosis, "engine")
        self.hardware.stop()
        self.flush(FAILED_START_WAIT_S)


def _flush_at_exit(reference: weakref.ref[Runtime]) -> None:
    if (runtime := reference()) is not None and runtime.pid == os.getpid():
        runtime._close_outputs(math.inf)
