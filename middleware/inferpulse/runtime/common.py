"""The parts that every process has, whether it serves alone, is one of several, or trains."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from inferpulse.config import Config
from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.bus_monitor import BusMonitor
from inferpulse.events.clock import Clock
from inferpulse.events.exporter_health import ExporterHealth
from inferpulse.events.identity import NodeIdentity
from inferpulse.events.internal_errors import InternalErrors
from inferpulse.events.log import Log
from inferpulse.events.notices import Notices
from inferpulse.events.pacing import Pacer
from inferpulse.events.state import State
from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.registry import Exporters
from inferpulse.handles.server import HandleServer
from inferpulse.node.availability import Availability
from inferpulse.node.context_watch import ContextWatch
from inferpulse.node.engine import EngineState
from inferpulse.node.failures import FailureReporter
from inferpulse.node.fault_conditions import FaultConditions
from inferpulse.requests.engine_info import EngineInfo
from inferpulse.requests.record import Context
from inferpulse.requests.store import RequestStore
from inferpulse.runtime.gpu_state import read_gpu_state
from inferpulse.runtime.ticker import Ticker
from inferpulse.steps.attribution import Attribution
from inferpulse.steps.loop_lag import LoopWatch
from inferpulse.steps.windows import StepWindows
from inferpulse.storage.history.output import Output
from inferpulse.storage.history.queries import Queries
from inferpulse.storage.history.recorder import Recorder
from inferpulse.storage.history.runs import RunFile
from inferpulse.storage.incidents import Incidents
from inferpulse.storage.journal import Journal


class CommonParts:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        describe_node: Callable[[], dict[str, Any]],
        has_peers: Callable[[], bool],
    ) -> None:
        """`describe_node` is for incidents. Neither function is called before this returns."""
        self.config = config
        self.clock = clock
        # One lock for all parts: an event's consumers run on its publisher's stack and call into
        # other parts, so separate locks would be taken in both orders. Each part takes it inside
        # its own methods, and nothing that holds it blocks or calls a user's code.
        self.lock = lock = threading.RLock()
        self.log = Log()
        self.errors = InternalErrors(self.log, strict=config.strict)
        self.bus = bus = Bus(clock, self.errors, lock)
        self.notices = notices = Notices(bus, self.log)
        self.state = State(bus)
        self.identity = identity = NodeIdentity(config.node_name, bus.instance)

        info = EngineInfo()
        self.request_metrics = metrics = RequestMetrics(bus, info)
        token_gaps = metrics.inter_token.observe, metrics.note_token_gap
        context = Context(bus, identity, info, config.progress_interval, *token_gaps)
        self.requests = requests = RequestStore(context, lock)
        self.hardware = hardware = Hardware(
            bus, lock, notices, config.gpu_interval, config.devices, config.xid_actions
        )

        self.availability = Availability(bus, lock, config.unready_on, config.restart_on)
        context_watch = ContextWatch(bus, lock, self.availability)
        self.failures = FailureReporter(bus, lock, requests, hardware, context_watch)
        self.handles = HandleServer(bus, lock, notices, requests, self.failures)
        self.step_windows = StepWindows(config.export.steps_per_report)
        self.engine = EngineState(
            bus,
            lock,
            self.availability,
            info,
            self.step_windows,
            requests.engine_has_work,
        )
        self.fault_conditions = FaultConditions(
            bus, lock, self.availability, hardware.gpus.is_surely_in_use
        )

        in_real_time = clock.monotonic is time.monotonic
        self.loop_watch = LoopWatch(requests.any_in_flight, in_real_time=in_real_time)
        self.attribution = attribution = Attribution(
            bus,
            requests,
            self.loop_watch,
            config.tenants,
            lambda: read_gpu_state(hardware, self.engine, has_peers=has_peers()),
        )

        self.bus_monitor = BusMonitor(bus, lambda: requests.coalesced_updates)
        self.incidents = Incidents(
            bus,
            lock,
            identity,
            notices,
            requests,
            attribution,
            config.state_dir,
            describe_node,
            self.availability.holds,
        )
        self.exporter_health = health = ExporterHealth(bus, self.log)
        self.exporters = Exporters()
        self.journal = None
        if (folder := config.journal_dir) is not None:
            self.journal = Journal(
                bus, health, requests, attribution, folder, config.journal_max_bytes
            )
        self.history, on_damage = None, None
        if config.history:
            run_file, list_incidents = RunFile(identity, bus.instance), self.incidents.load_previous
            output = partial(Output, config, identity, run_file, notices, health, list_incidents)
            self.history = Recorder(bus, identity, requests, attribution, output)
            on_damage = self.history.output.found_damaged.append
        self.pacer = Pacer(requests.any_in_flight)
        self.saved_requests = Queries(config.state_dir, identity, self.pacer, on_damage)

        self.ticker = Ticker(bus)
        self.ticker.each_tick(
            requests.tick,
            hardware.tick,
            self.engine.tick,
            self.fault_conditions.tick,
            attribution.tick,
        )
        if self.history is not None:
            self.ticker.each_tick(self.history.tick)
        self.ticker.each_second(
            self.incidents.update, health.report, self.exporters.report, self.bus_monitor.report
        )
