"""Builds one process's parts, and takes them from its start to its last flush."""

import asyncio
import atexit
import logging
import os
import pickle
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from inferpulse.common import notices
from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.common.log import Log
from inferpulse.common.node_folder import NodeFolder
from inferpulse.common.otel.destinations import find_destinations
from inferpulse.common.process_tree import Processes
from inferpulse.common.ticker import Ticker
from inferpulse.config import Config, unknown_variables
from inferpulse.schema import facts
from inferpulse.schema.devices import DeviceSelection, Diagnosis, visible_devices
from inferpulse.schema.engine import EngineInfo
from inferpulse.schema.kinds.node import NodeStarting
from inferpulse.schema.messages import Flush, Flushed, ForApp, Hello, Logged, Restate
from inferpulse.schema.status import NodeStatus
from inferpulse.schema.telemetry import Destination
from inferpulse.schema.tenants import Tenant
from inferpulse.server.handles.server import HandleServer
from inferpulse.server.link.events import Events
from inferpulse.server.link.link import Link, OpenThread
from inferpulse.server.link.subscribers import Subscribers
from inferpulse.server.node import work
from inferpulse.server.node.admission import wake_on_engine_news
from inferpulse.server.node.availability import Availability
from inferpulse.server.node.controller import Node
from inferpulse.server.node.engine import EngineState
from inferpulse.server.node.failures import FailureReporter
from inferpulse.server.node.loop_watch import LoopWatch
from inferpulse.server.node.peers import Peers
from inferpulse.server.node.step_log import StepLogs
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.workers.membership import Membership
from inferpulse.server.workers.peers import TablePeers
from inferpulse.server.workers.shutdown import WorkerShutdown
from inferpulse.server.workers.sync import PeerSync
from inferpulse.version import __version__

if TYPE_CHECKING:
    from inferpulse.server.otel.app_providers import AppProviders
    from inferpulse.server.otel.tracing import Tracing

FAILED_START_WAIT_S = 2.0
OPEN_TIMEOUT_S = 30.0
LOG_FLUSH_S = 0.5
# However little time is left: a run that history has not closed is taken for a crash.
LEAST_FLUSH_S = 1.5


class Runtime:
    """Building one opens nothing."""

    def __init__(self, config: Config, clock: Clock, open_thread: OpenThread) -> None:
        self.config = config
        self.clock = clock
        self.pid = os.getpid()
        self.node_name = config.node_name or socket.gethostname()
        self.node_id = instance = secrets.token_hex(4)
        # For the parts that decide, which call each other. Nothing that holds it blocks.
        self.lock = lock = threading.RLock()
        self.log = log = Log()
        self.errors = errors = InternalErrors(log, strict=config.strict)
        self.link = link = Link(
            Hello(instance, self.pid, instance, self.pid), clock, errors, open_thread
        )
        self.events = events = Events(link, clock, errors)
        self.notices = notices.Notices(events.publish, log)
        self.subscribers = Subscribers(link, clock, errors)

        info, in_real_time = EngineInfo(), clock.monotonic is time.monotonic
        self.requests = requests = OpenRequests(link, clock, errors, info, lock)
        self.availability = availability = Availability(lock, config.unready_on, config.restart_on)
        self.engine = EngineState(link, events, clock, lock, availability, info, requests)
        self.failures = FailureReporter(link, events, clock, errors, lock, requests, availability)
        self.handles = HandleServer(
            instance, events, errors, lock, self.notices, requests, self.failures
        )
        self.step_logs = StepLogs(link, clock)
        self.loop_watch = LoopWatch(link, requests.by_id.__len__, in_real_time=in_real_time)
        self.ticker = Ticker(clock, errors)
        # Only a running server can say whether there are other workers. See `join_workers`.
        self.node = self._build_node(Peers())
        self.peer_sync: PeerSync | None = None
        self.worker_shutdown: WorkerShutdown | None = None
        self.tracing: Tracing | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self._app_providers: AppProviders | None = None
        self._folder: Path | None = None
        self._node_pid = self.pid
        # The latest of each kind.
        self._lasting_facts: dict[type, facts.Fact] = {}
        # For a server that sends no lifespan. By weak reference, so that this can be freed.
        self._at_exit = partial(_flush_at_exit, weakref.ref(self))
        atexit.register(self._at_exit)

        events.consume(notices.KINDS, self.notices.note_event)
        availability.on_own_change(lambda _: self._record_conditions())
        link.watch(requests.by_id.__len__, self.loop_watch.late_since)
        link.handle(Flush, self._on_flush)
        link.handle(Restate, lambda _: self._restate())
        link.handle(Logged, lambda logged: log.write(logged.level, logged.text))
        link.on_change(self._on_companion_change)
        if not in_real_time:
            link.apply_inline()

    def start(self) -> None:
        """The server is starting."""
        if not self.ticker.started:
            self.link.record(facts.Starting(self.clock.monotonic()))
            self.events.publish(NodeStarting(__version__), "node")
            self._start_background()

    def join_workers(self, supervisor_pid: int, ordinal: int) -> None:
        """Blocks."""
        try:
            membership = Membership(supervisor_pid, ordinal, self.config.stall_timeout, self.lock)
        except OSError as error:
            message = f"this worker cannot join the others, and is a node of its own: {error}"
            return self.notices.warn("workers", message, "node")
        peers = TablePeers(self.requests, membership.table, self.engine, membership.wake)
        self.node = node = self._build_node(peers)
        self.node_id, self._folder = membership.node_id, membership.folder
        self._node_pid = supervisor_pid
        membership.announce(self.link.instance)
        with self.lock:
            self.availability.on_own_change(peers.publish_conditions)
            peers.publish_conditions(self.availability.own_conditions())
        self.worker_shutdown = WorkerShutdown(
            membership.table, node.drain, supervisor_pid, membership.wake_all
        )
        self.peer_sync = PeerSync(membership, peers, node, self.notices, self.errors)
        return self.peer_sync.start()

    def open_node(self, *, prefers_process: bool) -> None:
        """Once the app has started, since it may set up providers as it does. Blocks."""
        node, now = self.node, self.clock.monotonic
        self.availability.on_change(node.health_changed)
        wake_on_engine_news(node.gate, self.engine, self.requests)
        self.ticker.each_tick(node.tick)
        if node.gate.adaptive is not None:
            self.ticker.each_tick(lambda now: self._warn_of_lost_signal())
        self._place_companion(prefers_process=prefers_process)
        self.record_status()
        self.watch_devices()
        self._send_lasting(facts.Serving(now(), self.node_id, self.open_telemetry()))
        if self.tracing is not None:
            self.engine.time_steps()
        self.link.command("open", OPEN_TIMEOUT_S)

    def start_job(self) -> None:
        """In place of `start` and `open_node`, for a process that serves nothing."""
        self.link.stay_on_thread()
        self.link.apply_inline()
        self._start_background()
        self.watch_devices()

    def serve_on(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.subscribers.run_on(loop)
        self.loop_watch.start()

    def set_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        self.node.set_tenants(tenants)
        self._send_lasting(facts.TenantsListed(self.clock.monotonic(), dict(tenants)))

    def watch_devices(self) -> None:
        """After the engine has warmed up: the first reading is the baseline for free memory."""
        devices = self.engine.devices or DeviceSelection(visible_devices())
        if self.config.devices is not None:
            devices = DeviceSelection(self.config.devices, runtime_order=False)
        top = self.engine.top_pid or Processes().top
        self._send_lasting(facts.DevicesChosen(self.clock.monotonic(), devices, top))
        self.failures.host.count_new_kills()
        self.ticker.each_second(lambda: self.failures.host.count_new_kills())

    def open_telemetry(self) -> list[Destination]:
        """OpenTelemetry is imported only if something has a destination."""
        destinations = find_destinations(self.config.export)
        with self.errors.guard("start_up"):
            if "traces" in destinations:
                from inferpulse.server.otel.tracing import Tracing

                self.tracing = Tracing(destinations["traces"], self.link, self.clock)
            if signals := [signal for signal, where in destinations.items() if where.is_for_app]:
                from inferpulse.server.otel.app_providers import AppProviders

                self._app_providers = AppProviders(signals, self.errors)
                self.link.handle(ForApp, self._app_providers.take)
        return list(destinations.values())

    def status(self) -> NodeStatus:
        node, engine, started_at = self.node, self.engine, self.node.peers.started_at()
        with self.lock:
            return NodeStatus(
                node.health,
                node.drain.stopping,
                self.ticker.uptime() if started_at is None else time.monotonic() - started_at,
                node.capacity(),
                node.gate.describe(),
                node.policies.has_targets,
                node.totals(),
                node.workers(),
                node.facts(),
                engine.models,
                engine.adapters,
                engine.stages_now,
                node.load(),
                engine.has_reported_load,
                engine.under_pressure,
                self.availability.subjects("check_failed"),
                dict(self.notices.warnings),
                dict(self.notices.fallbacks),
                dict(self.errors.counts),
            )

    def record_status(self) -> None:
        with self.lock:
            self.link.send(facts.StatusRead(self.clock.monotonic(), self.status()))

    def record_failed_start(self, diagnosis: Diagnosis) -> None:
        self.watch_devices()
        self.link.command("read_devices", FAILED_START_WAIT_S)
        self.failures.startup_failed(diagnosis, "engine")
        self.flush(FAILED_START_WAIT_S)

    def stop_serving(self) -> None:
        if remaining := work.summarize(self.node.drain.remaining_work()):
            message = f"stopping with work undone: {', '.join(remaining)}"
            self.notices.warn("work_undone", message, "node")
        for state in self.requests.in_flight():
            if state.abandoned:
                self.requests.end_now(state)
        self.node.stop()
        self.stop_background()

    def stop_background(self) -> None:
        self.handles.close()
        self.loop_watch.stop()
        self.ticker.stop()

    def flush(self, timeout: float) -> None:
        """Blocks until what must outlive the process is written, for about `timeout` at most."""
        atexit.unregister(self._at_exit)
        timeout = min(timeout, self.config.export.export_timeout)
        deadline = time.monotonic() + timeout
        self.requests.tell_responses()
        self.record_status()
        if self._app_providers is not None:
            self.link.command("export", timeout)
            self._app_providers.close(max(deadline - time.monotonic(), 0))
        self.link.command("finish", max(deadline - time.monotonic(), 0), LEAST_FLUSH_S)
        self.log.flush(min(max(deadline - time.monotonic(), 0), LOG_FLUSH_S))

    def close(self, timeout: float) -> None:
        """Lets subscribers get their last events. Blocks."""
        atexit.unregister(self._at_exit)
        self.link.close(timeout)
        self.subscribers.finish(timeout)

    def _build_node(self, peers: Peers) -> Node:
        parts = self.link, self.clock, self.errors, self.lock, self.requests, self.availability
        return Node(self.config, *parts, self.engine, peers)

    def _start_background(self) -> None:
        for name, message in unknown_variables().items():
            self.notices.warn(f"unknown_setting:{name[:64]}", message, "node")
        conditions, link = self.failures.conditions, self.link
        self.ticker.each_tick(link.tick, self.requests.tick, self.engine.tick, conditions.tick)
        self.ticker.each_tick(lambda now: link.send(facts.Ticked(now)))
        self.ticker.each_second(self.requests.tell_responses, self.record_status)
        self.ticker.start()

    def _place_companion(self, *, prefers_process: bool) -> None:
        wanted, has_peers = self.config.companion, self.peer_sync is not None
        if has_peers and wanted == "thread":
            message = "several workers share one companion, so it is a process and not a thread"
            self.notices.fallback("companion", message, "node", logging.WARNING)
        is_auto_process = wanted == "auto" and prefers_process and not self.link.is_inline
        if not (has_peers or wanted == "process" or is_auto_process):
            return self.link.stay_on_thread()
        try:
            if self._folder is None:
                self._own_folder = NodeFolder(self.pid, self.node_id)
                self._folder = self._own_folder.path
        except OSError as error:
            self.link.stay_on_thread()
            return self._say_thread_is_used(str(error))
        # A function of the user's may not be importable there, and is never called there.
        values = dict(self.config)
        values["tenant_from"] = (
            "function" if callable(values["tenant_from"]) else values["tenant_from"]
        )
        settings = pickle.dumps((self.config.model_fields_set, values))
        fall_back = None if has_peers else self._say_thread_is_used
        hello = Hello(self.link.instance, self.pid, self.node_id, self._node_pid, settings)
        return self.link.move_to_process(self._folder, hello, fall_back)

    def _say_thread_is_used(self, why: str) -> None:
        message = f"the companion's process cannot be started ({why}), so a thread does its work"
        self.notices.fallback("companion", message, "node", logging.WARNING)

    def _on_companion_change(self, problem: str | None) -> None:
        if problem is None or self.link.process is None:
            self.notices.clear("companion", "node")
        else:
            message = f"the companion is being replaced, since {problem}. Serving goes on"
            self.notices.warn("companion", message, "node")

    def _on_flush(self, flush: Flush) -> None:
        if flush.with_responses:
            self.requests.tell_responses()
        self.record_status()
        self.link.tell(Flushed(flush.number))

    def _send_lasting(self, fact: facts.Fact) -> None:
        self._lasting_facts[type(fact)] = fact
        self.link.send(fact)

    def _restate(self) -> None:
        for fact in list(self._lasting_facts.values()):
            self.link.record(fact)
        self.engine.describe()
        self.subscribers.restate()
        self._record_conditions()

    def _record_conditions(self) -> None:
        conditions = self.availability.own_conditions()
        self.link.record(facts.ConditionsChanged(self.clock.monotonic(), conditions))
        self.record_status()
        self.link.wake()  # the companion takes several workers' changes in the order that they come

    def _warn_of_lost_signal(self) -> None:
        if (adaptive := self.node.gate.adaptive) is not None and adaptive.signal.source == "lost":
            message = "adaptive admission has no signal, so it lets every request in"
            self.notices.warn("admission_signal", message, "node")
        else:
            self.notices.clear("admission_signal", "node")


def _flush_at_exit(reference: weakref.ref[Runtime]) -> None:
    if (runtime := reference()) is not None and runtime.pid == os.getpid() and runtime.link.is_used:
        runtime.flush(runtime.config.export.export_timeout)
