"""The one place where the parts are wired together. There is one `Runtime` for each process."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from inferpulse.config import Config, unknown_variables
from inferpulse.events.bus import Bus
from inferpulse.events.clock import Clock, Timer
from inferpulse.events.event import SCHEMA_VERSION
from inferpulse.events.faults import Faults
from inferpulse.events.kinds.node import NodeStarting
from inferpulse.events.notices import Notices
from inferpulse.events.self_report import SelfReport
from inferpulse.events.state import State
from inferpulse.export.node_metrics import collect_node
from inferpulse.export.request_metrics import RequestMetrics
from inferpulse.export.series import Series
from inferpulse.failures import Failures
from inferpulse.node.controller import Node
from inferpulse.requests.record import Context
from inferpulse.requests.store import RequestStore
from inferpulse.version import __version__

TICK_S = 0.25


class Runtime:
    """Building one opens nothing. `start` begins the background work, and `stop` ends it."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self.config = config
        self.clock = clock
        self.pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.faults = Faults(strict=config.strict)
        self.bus = bus = Bus(clock, self.faults)
        self.notices = Notices(bus)
        self.state = State()
        bus.consume(self.state.kinds, self.state.apply)
        self.metrics = RequestMetrics(bus)
        context = Context(bus.publish, config.progress_interval, self.metrics.inter_token.observe)
        self.requests = RequestStore(bus, context)
        self.failures = Failures(bus, self.requests)
        self.node = Node(config, bus, self.state, self.requests.engine_has_work)
        self.pipeline = SelfReport(bus)
        # Called with the time, off the event loop. They must not block.
        self.on_tick: list[Callable[[float], None]] = [self.requests.tick, self.node.tick]
        self.on_second: list[Callable[[], None]] = [
            self.node.report_capacity,
            self._report_pipeline,
        ]
        self._ticker: Timer | None = None
        self._started_at = self._reported_at = clock.monotonic()

    def start(self) -> None:
        if self._ticker is not None:
            return
        self._started_at = self.clock.monotonic()
        self.bus.publish(NodeStarting(__version__), "node")
        for name, message in unknown_variables().items():
            self.notices.warn(f"unknown_setting:{name[:64]}", message, "node")
        self._ticker = self.clock.repeat(TICK_S, self._tick)

    def stop(self) -> None:
        self.node.stop()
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

    def collect(self) -> list[Series]:
        with self.bus.lock:
            return self.metrics.collect() + collect_node(self.node, self.state, self.pipeline)

    def snapshot(self) -> dict[str, Any]:
        """What `/pulse/state` serves."""
        node, engine, state = self.node, self.node.engine, self.state
        with self.bus.lock:
            health, load, now = node.health, engine.load(), self.clock.monotonic()
            return {
                "v": SCHEMA_VERSION,
                "version": __version__,
                "instance": self.bus.instance,
                "time": self.bus.unix_time(now),
                "node": {
                    "status": health.status,
                    "reasons": list(health.reasons),
                    "live": health.live,
                    "uptime_s": now - self._started_at,
                    "failed_checks": node.availability.subjects("check_failed"),
                    "warnings": dict(state.warnings),
                    "fallbacks": dict(state.fallbacks),
                },
                "capacity": node.capacity(),
                "in_flight": state.in_flight,
                "totals": dict(state.totals),
                "engine": {
                    **asdict(engine.facts),
                    "models": engine.models,
                    "adapters": engine.adapters,
                    "stages": engine.stages_now,
                    "running": load.running,
                    "waiting": load.waiting,
                    "cpu_fallback": state.cpu_fallback,
                },
                "cache": {
                    "usage_ratio": load.kv_usage,
                    "under_pressure": engine.under_pressure,
                    **self._cache_counts(),
                },
                "devices": [],
                "events": self.pipeline.snapshot(),
            }

    def _cache_counts(self) -> dict[str, int | None]:
        """A count that no hook feeds is unknown, not zero."""
        hooks = self.node.engine.facts.hooks
        seen = dict.fromkeys(("evicted_blocks", "resets"), hooks == "scheduler")
        seen["preemptions"] = self.requests.context.engine_seen
        return {
            name: count if count or seen.get(name, True) else None
            for name, count in self.state.cache.items()
        }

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
            self.faults.note("tick", error)

    def _report_pipeline(self) -> None:
        self.pipeline.coalesced = self.requests.context.coalesced
        self.pipeline.report()
