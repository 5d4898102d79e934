"""The companion: one for the node, on a thread of the server or in a process of its own."""

import logging
import secrets
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.common.notices import Notices
from inferpulse.common.streams import write_or_drop
from inferpulse.common.ticker import Ticker
from inferpulse.companion import snapshot
from inferpulse.companion.alerts.alerts import Alerts
from inferpulse.companion.alerts.burning import BurnWatch
from inferpulse.companion.analysis.node_events import NodeEvents
from inferpulse.companion.analysis.requests.record import Context
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.analysis.steps.windows import StepWindows
from inferpulse.companion.api.routes import Routes
from inferpulse.companion.api.state_view import describe_node
from inferpulse.companion.devices.faults import Faults
from inferpulse.companion.devices.gpu_state import read_gpu_state
from inferpulse.companion.devices.hardware import Hardware
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.bus_monitor import BusMonitor
from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.events.state import State
from inferpulse.companion.export.console import summarize_node
from inferpulse.companion.export.exporter import ExportSources, Summary
from inferpulse.companion.export.metrics.collector import MetricsCollector
from inferpulse.companion.export.metrics.request import RequestMetrics
from inferpulse.companion.export.registry import Exporters
from inferpulse.companion.facts import FactReader
from inferpulse.companion.planning.planning import Planning
from inferpulse.companion.restorable import Restorable
from inferpulse.companion.session import Session
from inferpulse.companion.store.history.output import Output
from inferpulse.companion.store.history.recorder import Recorder
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.unowned import UnownedUsage
from inferpulse.companion.store.incidents import Incidents
from inferpulse.companion.store.journal import Journal
from inferpulse.companion.workers import Worker, Workers
from inferpulse.config import Config
from inferpulse.schema.engine import EngineInfo
from inferpulse.schema.facts import DevicesChosen, Serving
from inferpulse.schema.messages import DeviceChanged, ForApp, Hello, Logged, StepModels, ToServer
from inferpulse.schema.series import Series
from inferpulse.schema.telemetry import Destination

# However little time is left: a run that history has not closed is taken for a crash.
HISTORY_CLOSE_S = 1.0
LAST_ALERT_S = 0.5
RECOVERY_WAIT_S = 10.0
INCIDENT_SCAN_WAIT_S = 1.0


class Companion(Restorable):
    """Building one opens nothing, unless it replaces another. Facts do that."""

    SAVED = ("_serving", "_devices")

    def __init__(
        self,
        config: Config,
        clock: Clock,
        hello: Hello,
        placement: Literal["thread", "process"],
        folder: Path | None,
    ) -> None:
        """`hello` is the first worker's. `folder` is the node's, where snapshots are kept."""
        self.config = config
        self.placement = placement
        self.sessions: dict[str, Session] = {}
        # Nothing more is saved or exported.
        self.is_finished = False
        self._pid = hello.node_pid
        self._serving: Serving | None = None
        self._devices: DevicesChosen | None = None
        self._incident_scan: threading.Thread | None = None
        is_replacement = folder is not None and not snapshot.claim_first(folder)

        # An event's consumers run on its publisher's stack and call into other parts, so those
        # share a lock. Nothing that holds it blocks, and no server's request waits for it.
        self.lock = lock = threading.RLock()
        self.errors = errors = InternalErrors(self, strict=config.strict)
        instance = secrets.token_hex(4) if is_replacement else hello.node_id
        self.bus = bus = Bus(clock, errors, lock, instance)
        self.notices = notices = Notices(bus.publish, self)
        self.identity = identity = NodeIdentity(config.node_name, hello.node_id)
        self.workers = workers = Workers()
        self.state = State(bus)
        self.node_events = NodeEvents(bus, config)
        self.requests = requests = RequestStore(bus, lock)
        self.request_metrics = RequestMetrics(bus, self._engine_name)
        self.step_windows = StepWindows(config.export.steps_per_report)
        self.hardware = hardware = Hardware(
            bus, lock, notices, config.gpu_interval, config.xid_actions
        )
        self.faults = Faults(
            bus, lock, hardware, lambda: [one.id for one in requests.in_flight()], self._tell_all
        )
        self.attribution = attribution = Attribution(
            bus,
            requests,
            config.tenants,
            lambda: read_gpu_state(
                hardware, has_one_engine=workers.has_one_engine, total=workers.total_devices
            ),
        )
        self.bus_monitor = BusMonitor(bus, lambda: requests.coalesced_updates)
        self.exporter_health = health = ExporterHealth(bus, self)
        self.burn_watch = BurnWatch(notices, attribution.recent_attainment)
        self.alerts = Alerts(config, bus, lock, identity, self.node_events, notices, health)
        self.incidents = Incidents(
            bus,
            lock,
            identity,
            notices,
            requests,
            attribution,
            config.state_dir,
            self._describe_for_incident,
            self.alerts,
        )
        self.exporters = Exporters()
        self.journal = None
        if (journal_dir := config.journal_dir) is not None:
            limit = config.journal_max_bytes
            self.journal = Journal(bus, health, requests, attribution, journal_dir, limit)
        self.planning = planning = Planning(self)
        self.history = None
        if config.history:
            run_file = RunFile(identity, instance, hello.node_pid, config.history_max_bytes)
            output = Output(
                config, identity, run_file, notices, health, self.incidents.load_previous
            )
            replaced_at = clock.monotonic() if is_replacement else None
            unowned = UnownedUsage(bus, identity, attribution, lambda: workers.lost_facts)
            sources = requests, attribution, output, unowned, planning.run_log.take_notes
            self.history = Recorder(bus, identity, *sources, replaced_at)
        self.metrics = MetricsCollector(self)
        self.routes = Routes(self)
        self.facts = FactReader(self)
        self._ticker = Ticker(clock, errors)
        if folder is not None and is_replacement:
            self._take_over(folder)

    def connect(self, hello: Hello, send: Callable[[ToServer], None]) -> Session:
        with self.lock:
            if (worker := self.workers.by_instance.get(hello.instance)) is None:
                worker = Worker(hello.instance, hello.pid, self._context_for(hello.instance))
                self.workers.by_instance[worker.instance] = worker
            self.sessions[worker.instance] = session = Session(
                self, worker, send, hello.published_facts
            )
            session.update_subscribers()
            for device, condition in self.faults.conditions.items():
                send(DeviceChanged(device, condition))
        return session

    def disconnect(self, worker: Worker) -> None:
        """If it had not finished, it was killed, and that is an incident."""
        if (session := self.sessions.pop(worker.instance, None)) is not None:
            session.close()
        with self.lock:
            if not worker.has_finished:
                self.incidents.note_unclean_stop(
                    worker.pid, self.requests.in_flight(worker.instance)
                )
                for other in self.sessions.values():
                    other.queries.streams.note_gap("worker_gone")
            self.requests.lose(worker.instance, worker.heard_at, has_all_reports=True)
            self.workers.remove(worker)
            self.attribution.forget_worker(worker.instance)
            self.assess_health()

    def tell(self, worker: Worker, message: ToServer) -> None:
        if (session := self.sessions.get(worker.instance)) is not None:
            session.send(message)

    def write(self, level: int, message: str) -> None:
        """Logs it through a worker, where the app's handlers are."""
        if (session := self._first_session()) is not None:
            session.send(Logged(level, message))
        elif level >= logging.WARNING:
            write_or_drop(sys.stderr, f"inferpulse: {message}\n")

    def start(self) -> None:
        """A server is starting."""
        if not self._ticker.started:
            if self.history is not None:
                self.history.start()
            self._start_background()

    def start_job(
        self,
        destinations: list[Destination],
        collect: Callable[[], list[Series]],
        summarize: Callable[[], Summary],
    ) -> None:
        """In place of `start` and a `Serving`, for a process that serves nothing. Blocks."""
        self._start_background()
        self._open_exporters(
            destinations, lambda: [*collect(), *self.metrics.collect_process()], summarize
        )

    def note_serving(self, serving: Serving) -> None:
        self._serving = self._serving or serving

    def open_if_serving(self) -> None:
        """Blocks, the first time."""
        if self._serving is None or self._incident_scan is not None:
            return
        self._incident_scan = threading.Thread(None, self._load_incidents, "inferpulse-incidents")
        self._incident_scan.daemon = True
        self.identity.join(self._serving.node_id)
        if self.history is not None:
            self.history.begin_writing()
        self._ticker.each_second(self._report_capacity, self._note_output, self.planning.tick)
        if self.config.admission == "adaptive":
            self._ticker.each_tick(self._send_step_models)
        self._open_exporters(self._serving.destinations, self.metrics.collect, self._summarize)
        self._incident_scan.start()

    def wait_for_incidents(self) -> None:
        """So that the first state lists them, unless the disk is slow."""
        if self._incident_scan is not None:
            self._incident_scan.join(INCIDENT_SCAN_WAIT_S)

    def watch_devices(self, devices: DevicesChosen) -> None:
        self._devices = self._devices or devices
        self.hardware.start(self._devices, self.faults.process_killed)

    def assess_health(self, at: float | None = None) -> None:
        with self.lock:
            self.node_events.note_conditions([w.conditions for w in self.workers.working()], at)

    def finish(self, timeout: float) -> None:
        """Blocks until what must outlive the node is written, for at most `timeout`. While a
        worker still serves, only history is brought up to date."""
        deadline = time.monotonic() + timeout
        with self.lock:
            is_last = not self.is_finished and all(w.has_finished for w in self.workers.all())
            self.is_finished |= is_last
        if not is_last:
            if self.history is not None:
                self.history.save_now()
            return
        self._stop_background()
        self.incidents.update(is_last=True)
        if self.journal is not None:
            self.journal.close()
        if self.history is not None:
            self.history.close()
        self.exporters.close(deadline)
        if self.history is not None:
            self.history.join(max(deadline - time.monotonic(), HISTORY_CLOSE_S))
        if self.journal is not None:
            self.journal.join(max(deadline - time.monotonic(), 0))
        self.incidents.flush(max(deadline - time.monotonic(), 0))
        self.alerts.close(max(deadline - time.monotonic(), LAST_ALERT_S))

    def stop_if_unused(self) -> None:
        """A worker is about to disconnect. It need not have asked for a flush."""
        if all(worker.has_finished for worker in self.workers.all()):
            self._stop_background()
            self.routes.stop()

    def abandon(self) -> None:
        """Another takes over before anything was served. Blocks."""
        self.is_finished = True
        self._stop_background()
        self.incidents.flush()
        self.alerts.close(0)
        if self.journal is not None:
            self.journal.close()
            self.journal.join(HISTORY_CLOSE_S)
        if self.history is not None:
            self.history.abandon()
            self.history.join(HISTORY_CLOSE_S)

    def _take_over(self, folder: Path) -> None:
        self.attribution.caches.start_late(self.bus.clock.monotonic())
        try:
            unsaved = snapshot.restore(self, folder)
        except Exception as error:
            return self.errors.note("snapshot", error)
        if self.workers.by_instance or self._serving is not None:
            self.start()
        if self._devices is not None:
            self.watch_devices(self._devices)
        if self.history is not None and unsaved is not None:
            self.history.take_over(unsaved)
        return self.open_if_serving()

    def _context_for(self, worker: str) -> Context:
        metrics = self.request_metrics
        gaps = metrics.inter_token.observe, metrics.note_token_gap
        about = self.identity, EngineInfo(), self.config.progress_interval
        return Context(worker, self.bus, *about, *gaps, self.requests.count_coalesced, worker)

    def _engine_name(self) -> str | None:
        names = (worker.context.engine.facts.name for worker in self.workers.all())
        return next(filter(None, names), None) or self.workers.engine_name

    def _first_session(self) -> Session | None:
        sessions = (self.sessions.get(worker.instance) for worker in self.workers.working())
        return next(filter(None, sessions), None)

    def _tell_all(self, message: ToServer) -> None:
        for session in list(self.sessions.values()):
            session.send(message)

    def _send_to_app(self, worker: str | None, message: ForApp) -> None:
        if (session := self.sessions.get(worker or "") or self._first_session()) is not None:
            session.send(message)

    def _start_background(self) -> None:
        if self.journal is not None:
            self.journal.start()
        ticker, health = self._ticker, self.exporter_health
        ticker.each_tick(lambda now: self.bus.follow_wall_clock(), lambda now: self.assess_health())
        ticker.each_tick(self.hardware.tick, self.faults.tick, self.attribution.tick)
        if self.history is not None:
            ticker.each_tick(self.history.tick)
        ticker.each_second(
            self.attribution.report_evictions, self.burn_watch.tick, self.alerts.tick
        )
        ticker.each_second(
            self.incidents.update, health.report, self.exporters.report, self.bus_monitor.report
        )
        ticker.start()

    def _stop_background(self) -> None:
        self.hardware.stop()
        self.planning.load_watch.stop()
        self._ticker.stop()

    def _open_exporters(
        self,
        destinations: list[Destination],
        collect: Callable[[], list[Series]],
        summarize: Callable[[], Summary],
    ) -> None:
        sources = ExportSources(
            self.config,
            self.bus,
            self.exporter_health,
            self.requests,
            self.attribution,
            self.request_metrics,
            self.step_windows,
            {where.signal: where for where in destinations},
            self._send_to_app,
            self.identity.id,
            self._pid,
            collect,
            summarize,
            lambda: self.facts.is_behind,
            serving=self._serving is not None,
        )
        self.exporters.open(sources)

    def _load_incidents(self) -> None:
        """Those of earlier runs, once history has recorded any unclean stop."""
        try:
            if self.history is not None:
                self.history.output.recovered.wait(RECOVERY_WAIT_S)
            self.incidents.load_previous(self.history.output.unclean_stops if self.history else ())
        except Exception as error:
            self.errors.note("incidents", error)

    def _report_capacity(self) -> None:
        with self.lock:
            if (status := self.workers.last_status) is not None:
                self.node_events.report_capacity(status.capacity, status.engine)

    def _note_output(self) -> None:
        if self.hardware.gpus.devices:
            ended, running, uncounted = self.metrics.output_tokens()
            self.hardware.note_output(ended + running, uncounted)

    def _send_step_models(self, now: float) -> None:
        for worker in self.workers.all():
            if models := self.attribution.step_models(worker.context.engine_id):
                self.tell(worker, StepModels(models))

    def _summarize(self) -> Summary:
        if (status := self.workers.last_status) is None:
            return Summary({}, {})
        state = msgspec.to_builtins(describe_node(self, status))
        return summarize_node(state, self.request_metrics.output_tokens)

    def _describe_for_incident(self) -> dict[str, Any]:
        state, status = None, self.workers.last_status
        if status is not None:
            state = describe_node(self, status)
            del state["incidents"]
        pid = self._pid if self.facts.source is None else self.facts.source.pid
        return {"pid": pid, "state": state, "device_history": self.hardware.history()}
