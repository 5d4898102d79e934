"""The one place where the parts are wired together. There is one `Runtime` for each process."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from inferpulse.config import Config, unknown_variables
from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.bus_monitor import BusMonitor
from inferpulse.events.clock import Clock, Timer
from inferpulse.events.event import SCHEMA_VERSION
from inferpulse.events.internal_errors import InternalErrors
from inferpulse.events.kinds.node import NodeStarting
from inferpulse.events.notices import Notices
from inferpulse.events.state import State
from inferpulse.export.console import Fields, serving_fields
from inferpulse.export.exports import Exports
from inferpulse.export.metrics.device import collect_devices
from inferpulse.export.metrics.node import (
    collect_node,
    count_requests,
    date_incidents,
    exporters_up,
)
from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.metrics.series import Series
from inferpulse.export.sources import Sources
from inferpulse.export.state_view import (
    describe_cache,
    describe_hardware,
    describe_node,
    known_cache_counts,
)
from inferpulse.node.controller import Node
from inferpulse.node.failures import FailureReporter
from inferpulse.requests.record import Context
from inferpulse.requests.store import RequestStore
from inferpulse.storage.incidents import Incidents
from inferpulse.version import __version__

TICK_S = 0.25


class Output(NamedTuple):
    ended_tokens: int = 0
    running_tokens: int = 0
    # Ended requests that generated something, in a number of tokens that is not known.
    uncounted_requests: int = 0


class Runtime:
    """Building one opens nothing. `start` begins the background work, and `stop` ends it."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self.config = config
        self.clock = clock
        self.pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.errors = InternalErrors(strict=config.strict)
        self.bus = bus = Bus(clock, self.errors)
        self.notices = Notices(bus)
        self.state = State()
        self.state.listen(bus)
        self.metrics = RequestMetrics(bus)
        context = Context(bus, config.progress_interval, self.metrics.inter_token.observe)
        self.requests = RequestStore(bus, context)
        self.hardware = Hardware(config, bus, self.notices)
        self.failures = FailureReporter(bus, self.requests, self.hardware)
        self.node = Node(config, bus, self.state, self.requests.engine_has_work)
        self.node.fault_watch.devices_certain = lambda: self.hardware.gpus.certain
        self.pipeline = BusMonitor(bus)
        self.incidents = Incidents(
            bus,
            self.notices,
            self.requests,
            config.state_dir,
            self._describe,
            self.node.availability.holds,
        )
        # With several workers these two are replaced: one by this worker's share, one by the sum.
        self.collect_for_export: Callable[[], list[Series]] = self.collect
        self.output: Callable[[], Output] = self.own_output
        windows = self.node.engine.windows
        sources = Sources(self.requests, self.metrics, windows, lambda: self.collect_for_export())
        self.exports = Exports(config, bus, sources)
        # Called with the time, off the event loop. They must not block.
        self.on_tick: list[Callable[[float], None]] = [
            self.requests.tick,
            self.hardware.tick,
            self.node.tick,
        ]
        self.on_second: list[Callable[[], None]] = [
            self.node.report_capacity,
            self._note_energy,
            self.incidents.update,
            self.exports.report,
            self._report_pipeline,
        ]
        self._collect_work: Callable[[], list[Series]] = self._collect_serving
        self._serving = True
        self._ticker: Timer | None = None
        self._started_at = self._reported_at = clock.monotonic()

    def start(self) -> None:
        if self._ticker is None:
            self.bus.publish(NodeStarting(__version__), "node")
            self._start_background()

    def open_exports(self) -> None:
        """Once the app has started. Blocks for a moment."""
        self.exports.open(self._console_fields, serving=True)

    def start_job(
        self, collect: Callable[[], list[Series]], describe: Callable[[], tuple[Fields, Fields]]
    ) -> None:
        """In place of `start`, for a process that serves nothing."""
        self._collect_work, self._serving = collect, False
        self._start_background()
        self.watch_hardware()
        with self.errors.guard("start_up"):
            self.exports.open(describe, serving=False)

    def watch_hardware(self) -> None:
        self.hardware.start(self.failures.process_killed)

    def set_reporting(self, reporting: bool) -> None:
        """Whether this worker is the one that reads the devices. The caller holds the lock."""
        if reporting != self.hardware.reporting:
            for device in () if reporting else self.hardware.gpus.devices:
                self.node.fault_watch.forget_device(device.identity.id)
            self.hardware.set_reporting(reporting)

    def flush(self, timeout: float) -> None:
        """Blocks until what must outlive the process is written, for at most `timeout`."""
        deadline = time.monotonic() + timeout
        self.incidents.update()
        self.exports.close(timeout)
        self.incidents.flush(max(deadline - time.monotonic(), 0))

    def stop(self) -> None:
        if self._serving:
            self.node.stop()
        self.hardware.stop()
        if self._ticker is not None:
            self._ticker.cancel()

    def describe_engine(self, **facts: Any) -> None:
        known = self.node.engine.facts
        for name, value in facts.items():
            if value is not None:
                setattr(known, name, value)
        self.metrics.provider = known.name or "unknown"
        context = self.requests.context
        context.context_tokens, context.block_size = known.context_tokens, known.block_size

    def cache_counts(self) -> dict[str, int | None]:
        return known_cache_counts(self.node, self.state, self.requests.context.engine_seen)

    def own_output(self) -> Output:
        with self.bus.lock:
            running = sum(record.engine_tokens for record in self.requests.in_flight.values())
            return Output(self.metrics.output_tokens, running, self.metrics.uncounted_requests)

    def collect(self) -> list[Series]:
        with self.bus.lock:
            hardware = self.hardware
            return [
                *self._collect_work(),
                exporters_up(dict(self.exports.health.working)),
                *collect_devices(
                    hardware.gpus.devices, hardware.host.last, hardware.energy_per_token
                ),
            ]

    def snapshot(self) -> dict[str, Any]:
        """What `/pulse/state` serves."""
        with self.bus.lock:
            now = self.clock.monotonic()
            return {
                "v": SCHEMA_VERSION,
                "version": __version__,
                "instance": self.bus.instance,
                "time": self.bus.unix_time(now),
                **describe_node(self.node, self.state, now - self._started_at),
                "cache": describe_cache(self.node, self.cache_counts()),
                **describe_hardware(self.hardware),
                "incidents": list(reversed(self.incidents.listed.values())),
                "exporters": dict(self.exports.health.working),
                "events": self.pipeline.snapshot(),
            }

    def _start_background(self) -> None:
        self._started_at = self.clock.monotonic()
        for name, message in unknown_variables().items():
            self.notices.warn(f"unknown_setting:{name[:64]}", message, "node")
        self.exports.start_journal()
        self._ticker = self.clock.repeat(TICK_S, self._tick)

    def _collect_serving(self) -> list[Series]:
        return [
            *count_requests(self.state.books()),
            *self.metrics.collect(),
            *collect_node(self.node, self.cache_counts(), self.pipeline),
            date_incidents(self.incidents.listed.values()),
        ]

    def _console_fields(self) -> tuple[Fields, Fields]:
        if not self.hardware.reporting:
            return {}, {}
        return serving_fields(msgspec.to_builtins(self.snapshot()), self.output().ended_tokens)

    def _describe(self) -> dict[str, Any]:
        state = self.snapshot()
        del state["incidents"]
        return {"state": state, "device_history": self.hardware.history()}

    def _note_energy(self) -> None:
        if self.hardware.reporting and self.hardware.gpus.devices:
            with self.bus.lock:
                ended, running, uncounted = self.output()
                self.hardware.note_output(ended + running, uncounted)

    def _tick(self) -> None:
        now = self.clock.monotonic()
        self.bus.follow_wall_clock()
        for step in self.on_tick:
            self._run_guarded(step, now)
        if now - self._reported_at >= 1:
            for report in self.on_second:
                self._run_guarded(report)
            self._reported_at = self.clock.monotonic()

    def _run_guarded(self, work: Callable[..., None], *args: float) -> None:
        try:
            work(*args)
        except Exception as error:
            self.errors.note("tick", error)

    def _report_pipeline(self) -> None:
        self.pipeline.coalesced = self.requests.context.coalesced
        self.pipeline.report()
