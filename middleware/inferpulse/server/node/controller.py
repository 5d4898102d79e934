"""The node as one of its workers sees it: open requests, the gate, the drain and capacity."""

import os
from collections.abc import Callable, Mapping
from threading import RLock

from msgspec.structs import replace

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.config import Config
from inferpulse.schema.conditions import Health
from inferpulse.schema.engine import EngineFacts, Load
from inferpulse.schema.facts import Stopped
from inferpulse.schema.status import Capacity, RequestTotals, WorkerStatus
from inferpulse.schema.tenants import Tenant
from inferpulse.server.admission.policy import NodeStatus
from inferpulse.server.link.link import Link
from inferpulse.server.node.admission import build_gate, build_policy_table
from inferpulse.server.node.availability import Availability
from inferpulse.server.node.capacity import measure
from inferpulse.server.node.drain import Drain
from inferpulse.server.node.engine import EngineState, combine, sum_known
from inferpulse.server.node.load_reports import orca_header
from inferpulse.server.node.peers import PeerEngine, Peers
from inferpulse.server.node.progress import ProgressWatch
from inferpulse.server.node.rates import RequestRates
from inferpulse.server.node.traffic import OpenRequest
from inferpulse.server.node.work import UntrackedRequest, Work
from inferpulse.server.requests.open_requests import OpenRequests


class Node:
    def __init__(
        self,
        config: Config,
        link: Link,
        clock: Clock,
        errors: InternalErrors,
        lock: RLock,
        requests: OpenRequests,
        availability: Availability,
        engine: EngineState,
        peers: Peers,
    ) -> None:
        self._config = config
        self.availability = availability
        self.engine = engine
        self._link = link
        self._now = now = clock.monotonic
        self._lock = lock
        self._requests = requests
        self.peers = peers
        self._on_probe: list[Callable[[], None]] = []
        self._work = Work(lambda: engine.is_busy())
        self.drain = Drain(
            link,
            clock,
            lock,
            availability,
            self._work,
            self.totals,
            peers.busy,
            config.drain_notice,
        )
        self.policies = build_policy_table(config, config.tenants)
        self.gate = build_gate(
            config, self.policies, self._status, engine, peers, now, lock, errors.note
        )
        self._rates = RequestRates(self.totals().by_outcome)
        self._progress = ProgressWatch(availability, engine, config.stall_timeout)
        self._ticked_at = now()

    @property
    def health(self) -> Health:
        return self.availability.health

    def set_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        """For the requests that come from now on."""
        policies = build_policy_table(self._config, tenants)
        with self._lock:
            self.policies = policies
            self.gate.limit_tenants(policies.limits_a_tenant)

    def totals(self) -> RequestTotals:
        with self._lock:
            return self.peers.totals() or self._requests.totals()

    def workers(self) -> list[WorkerStatus]:
        with self._lock:
            own = WorkerStatus(self._link.instance, os.getpid(), self._requests.totals().in_flight)
            return sorted([own, *self.peers.workers()], key=lambda worker: worker.pid)

    def load(self) -> Load:
        """Of all the node's engines."""
        return combine([self.engine.load(), *(other.load for other in self.peers.engines())])

    def facts(self) -> EngineFacts:
        """With the sizes of all the node's engines."""
        own = self.engine.facts
        engines: list[EngineFacts | PeerEngine] = [own, *self.peers.engines()]
        return replace(
            own,
            batch_slots=sum_known(engine.batch_slots for engine in engines),
            kv_capacity_tokens=sum_known(engine.kv_capacity_tokens for engine in engines),
        )

    def capacity(self) -> Capacity:
        with self._lock:
            return measure(self.health, self.gate, self.facts(), self.load())

    def load_header(self, *, as_json: bool) -> bytes:
        rates = self._rates.requests_per_s, self._rates.errors_per_s
        return orca_header(self.capacity(), self.load(), *rates, as_json=as_json)

    def add_request(self, request: OpenRequest) -> None:
        """From now until `remove_request`, a drain waits for it."""
        with self._lock:
            self._work.tracked.add(request)
            if self.peers.exist:
                self.peers.publish_busy(True, draining=False)

    def remove_request(self, request: OpenRequest) -> None:
        with self._lock:
            self._work.tracked.discard(request)
            if not self._work.tracked:
                self._work_changed()

    def add_untracked(self, name: str) -> UntrackedRequest:
        request = UntrackedRequest(name, self._now())
        with self._lock:
            self._work.untracked.add(request)
            if request.received_at < self.drain.refuse_at:
                self.peers.publish_busy(True, draining=False)
        return request

    def remove_untracked(self, request: UntrackedRequest) -> None:
        with self._lock:
            self._work.untracked.discard(request)
            self._work_changed()

    def made_progress(self, seconds: float) -> bool:
        """Whether there was any in the last `seconds`."""
        return self._now() - self._progress.last_progress_at <= seconds

    def on_probe(self, callback: Callable[[], None]) -> None:
        """It may be called from any thread."""
        self._on_probe.append(callback)

    def note_probe(self) -> None:
        """Somebody has asked for the node's health."""
        self.peers.count_probe()
        for notify in self._on_probe:
            notify()

    def peer_probes(self) -> int:
        """Rises when another worker is asked for the node's health."""
        return self.peers.probes()

    def stop(self) -> None:
        with self._lock:
            if not self.availability.holds("stopped"):
                self.availability.set("stopped", True)
                if not self.drain.retiring:
                    counts = self.drain.counts if self.drain.active else ()
                    self._link.send(Stopped(self._now(), *counts))

    def tick(self, now: float) -> None:
        elapsed, self._ticked_at = now - self._ticked_at, now
        # Thousands of streams may be open, so they are asked without the lock.
        activities = {request.poll_activity() for request in list(self._work.tracked)}
        with self._lock:
            self._progress.tick(now, activities, self._requests.totals().by_outcome["completed"])
            self._rates.update(self.totals().by_outcome, elapsed)
        self.gate.tick(now)
        self.recheck()

    def recheck(self) -> None:
        """Time has passed, or another worker has changed: a slot may be free, or a drain over."""
        self.gate.admit_waiting()
        with self._lock:
            self._work_changed()

    def health_changed(self, health: Health) -> None:
        if health.refuses_work:
            self.gate.refuse_waiting("unavailable")

    def _work_changed(self) -> None:
        """Outside a drain nothing waits, so the engine is not asked."""
        work, drain = self._work, self.drain
        if drain.active or drain.retiring:
            self.peers.publish_busy(work.remains(drain.refuse_at), draining=drain.active)
            drain.tick()
        else:
            self.peers.publish_busy(bool(work.tracked or work.untracked), draining=False)

    def _status(self) -> NodeStatus:
        return NodeStatus(self.availability.health.refuses_work, self.drain.refuse_at)
